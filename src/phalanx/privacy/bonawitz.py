"""One round of secure aggregation in one bucket (Bonawitz et al., 2017), without any I/O.

A member adds to its vector a mask of its own, and one for each peer, which that peer subtracts.
It shares the secrets behind both among the bucket. For each member the coordinator then rebuilds
exactly one: the own mask if the vector arrived, and the key of the pairwise masks if it did not.
Every key is used for a single round. Shamir's scheme is PyCryptodome's, as cryptography has none.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from phalanx.kernels.jit import Array
from phalanx.privacy.buckets import quorum, threshold
from phalanx.privacy.keystream import derive
from phalanx.privacy.masks import apply_masks
from phalanx.privacy.terms import PROOF_BYTES, Identity

SHARE_BYTES = 16
PARCEL_BYTES = 2 * SHARE_BYTES + 16
"""A share of each secret, and the cipher's tag."""
_SEALING, _MASKING, _KEYS = slice(0, 32), slice(32, 64), 64
ADVERT_BYTES = _KEYS + 2 + PROOF_BYTES
"""Two public keys, then the length of a proof and the proof."""


class Refusal(Exception):
    """The member takes no further part in this round."""


class Accusation(Refusal):
    """A peer's keys or shares are invalid."""


class Member:
    """One party's side. It takes the stages in order, with a quorum of its bucket."""

    def __init__(
        self, party: int, bucket: Sequence[int], context: bytes, identity: Identity | None
    ) -> None:
        self.party, self.bucket = party, bucket
        self._context, self._identity = context, identity
        self._own_seed, self._pair_seed = (secrets.token_bytes(SHARE_BYTES) for _ in range(2))
        self._sealing_key, self._mask_key = X25519PrivateKey.generate(), _mask_key(self._pair_seed)
        self._ciphers: dict[int, AESGCM] = {}
        self._masks: dict[int, tuple[bytes, int]] = {}
        self._shares: dict[int, bytes] = {}
        self._stage = 0
        self._present = set(bucket)

    def advertise(self) -> bytes:
        """This round's public keys, and the proof that they are this party's."""
        pair = self._sealing_key, self._mask_key
        keys = b"".join(key.public_key().public_bytes_raw() for key in pair)
        identity = self._identity
        proof = b"" if identity is None else identity.sign(self._signed(self.party, keys))
        assert len(proof) <= PROOF_BYTES
        return keys + len(proof).to_bytes(2) + proof.ljust(PROOF_BYTES, b"\0")

    def share(self, adverts: Mapping[int, bytes]) -> dict[int, bytes]:
        """A sealed parcel of shares for each peer that advertised."""
        peers = self._enter(1, adverts)
        size = len(self.bucket)
        own, pair = (
            Shamir.split(threshold(size), size, seed) for seed in (self._own_seed, self._pair_seed)
        )
        shares = {p: a[1] + b[1] for p, a, b in zip(self.bucket, own, pair, strict=True)}
        self._shares[self.party] = shares[self.party]
        for peer in peers:
            self._agree(peer, adverts[peer])
        return {p: self._ciphers[p].encrypt(_nonce(self.party), shares[p], None) for p in peers}

    def mask(self, words: Array, parcels: Mapping[int, bytes]) -> None:
        """Mask `words` in place, against each peer whose parcel came."""
        peers = self._enter(2, parcels)
        try:
            for peer in peers:
                self._shares[peer] = self._ciphers[peer].decrypt(_nonce(peer), parcels[peer], None)
        except InvalidTag:
            raise Accusation from None
        apply_masks(words, [(self._own_seed, 1), *(self._masks[peer] for peer in peers)])

    def reveal(self, survivors: Collection[int]) -> dict[int, bytes]:
        """For each member that shared, this one's share of one of its secrets."""
        # A reply lost with its connection is asked for again, and the same shares add nothing.
        if self._stage != 3 or set(survivors) != self._present:
            self._enter(3, survivors)
        return {
            party: both[:SHARE_BYTES] if party in survivors else both[SHARE_BYTES:]
            for party, both in self._shares.items()
        }

    def _enter(self, stage: int, present: Collection[int]) -> list[int]:
        """Begin `stage` among `present`; returns the peers."""
        remaining = set(present)
        orderly = stage == self._stage + 1 and self.party in remaining <= self._present
        if not orderly or len(remaining) < quorum(len(self.bucket)):
            raise Refusal
        self._stage, self._present = stage, remaining
        return sorted(remaining - {self.party})

    def _agree(self, peer: int, advert: bytes) -> None:
        proof = advert[_KEYS + 2 :][: int.from_bytes(advert[_KEYS : _KEYS + 2])]
        message = self._signed(peer, advert[:_KEYS])
        if self._identity is not None and not self._identity.verify(peer, message, proof):
            raise Accusation
        try:
            secret = self._sealing_key.exchange(X25519PublicKey.from_public_bytes(advert[_SEALING]))
            self._masks[peer] = _pair_mask(self._mask_key, self.party, peer, advert)
        except ValueError:  # a point of low order
            raise Accusation from None
        self._ciphers[peer] = AESGCM(derive(secret, b"parcel"))

    def _signed(self, party: int, keys: bytes) -> bytes:
        return b"phalanx masking keys %b party %d %b" % (self._context, party, keys)


def unmask(
    total: Array,
    bucket: Sequence[int],
    adverts: Mapping[int, bytes],
    survivors: Collection[int],
    revealed: Mapping[int, Mapping[int, bytes]],
) -> None:
    """The coordinator's side: remove, in place, the masks left in the survivors' `total`.

    `adverts` are those of the members that shared, and `revealed[holder][owner]` is a share.
    """
    holders = sorted(revealed)[: threshold(len(bucket))]
    masks = []
    for owner in adverts:
        seed = Shamir.combine([(bucket.index(h) + 1, revealed[h][owner]) for h in holders])
        if owner in survivors:
            masks.append((seed, -1))
        else:
            # What the lost party would have added cancels what the survivors did.
            key = _mask_key(seed)
            masks += [_pair_mask(key, owner, peer, adverts[peer]) for peer in survivors]
    apply_masks(total, masks)


def _mask_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(seed, b"mask key"))


def _pair_mask(key: X25519PrivateKey, party: int, peer: int, advert: bytes) -> tuple[bytes, int]:
    secret = key.exchange(X25519PublicKey.from_public_bytes(advert[_MASKING]))
    return secret, 1 if party < peer else -1


def _nonce(sender: int) -> bytes:
    """A pair's key seals two parcels, one in each direction."""
    return sender.to_bytes(12)
