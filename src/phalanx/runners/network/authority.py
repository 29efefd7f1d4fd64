"""The consortium's certificate authority: issuing, signing on request, and revoking."""

import datetime
import hashlib
import ipaddress
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from phalanx.core.errors import InputError, suggestion
from phalanx.runners.network import identity
from phalanx.runners.network.identity import (
    AUTHORITY,
    CERTIFICATE,
    COORDINATOR,
    KEY,
    PARTY,
    ROOT,
    Member,
    Roster,
    write_private,
)

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
REQUEST = "request.pem"
LIFETIME_DAYS = 3650
"""The authority's own."""

_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = datetime.timedelta(days=1)


class Authority:
    """The folder `DIR/authority`. It writes each member's identity folder beside itself.

    The others learn of a new member once `publish` is called.
    """

    def __init__(self, folder: Path, days: float = 365) -> None:
        self.folder, self.home, self.days = folder, folder / AUTHORITY, days
        if not (self.home / KEY).exists():
            raise InputError(f"{folder} holds no authority; start one with --host and --parties")
        self.key = identity.read_key(self.home / KEY)
        self.root = identity.read_certificate(self.home / ROOT)
        self.roster = Roster.read(self.home)

    @staticmethod
    def create(folder: Path) -> None:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder} already exists and is not empty; choose another folder")
        key = ec.generate_private_key(ec.SECP256R1())
        subject = _subject(f"Phalanx {secrets.token_hex(8)}", AUTHORITY)
        root = _draft(subject, subject, key.public_key(), LIFETIME_DAYS).sign(key, hashes.SHA256())
        write_private(folder / AUTHORITY / ROOT, root.public_bytes(_PEM))
        Roster(parties=[], revoked=[]).write(folder / AUTHORITY)
        _write_key(folder / AUTHORITY, key)

    def issue(self, name: str, hosts: Sequence[str] = ()) -> None:
        """Write a whole identity, key included. Only the coordinator has `hosts`."""
        key = ec.generate_private_key(ec.SECP256R1())
        self._certify(name, key.public_key(), hosts)
        _write_key(self.folder / name, key)

    def sign(self, name: str, key: ec.EllipticCurvePublicKey) -> None:
        """Certify a key that its party keeps."""
        self._certify(name, key, ())
        stale = self.folder / name / KEY
        if stale.exists() and identity.read_key(stale).public_key() != key:
            stale.unlink()

    def revoke(self, names: Sequence[str]) -> None:
        """Revoke members' certificates. Their names may then be provisioned again."""
        known = [*self.roster.parties, COORDINATOR]
        for name in names:
            if name not in known:
                raise InputError(f"there is no member {name!r}: {suggestion(name, known)}")
            certificate = identity.read_certificate(self._copy(name))
            self.roster.revoked.append(Member.of(certificate).serial)
        self.roster.parties = [party for party in self.roster.parties if party not in names]
        self.publish()

    def check_vacant(self, names: Sequence[str]) -> None:
        """Refuse names whose certificates are still good."""
        for name in names:
            if self._copy(name).exists():
                certificate = identity.read_certificate(self._copy(name))
                expired = certificate.not_valid_after_utc < datetime.datetime.now(datetime.UTC)
                if not expired and Member.of(certificate).serial not in self.roster.revoked:
                    raise InputError(
                        f"{name} already has a valid certificate; to replace it, "
                        f"add --revoke {name}"
                    )

    def _certify(self, name: str, key: ec.EllipticCurvePublicKey, hosts: Sequence[str]) -> None:
        role = COORDINATOR if name == COORDINATOR else PARTY
        uses = [ExtendedKeyUsageOID.SERVER_AUTH]
        if role == PARTY:  # It dials the coordinator, and in gossip it also answers neighbours.
            uses.append(ExtendedKeyUsageOID.CLIENT_AUTH)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        draft = (
            _draft(_subject(name, role), self.root.subject, key, self.days)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer, critical=False)
        )
        if hosts:
            draft = draft.add_extension(x509.SubjectAlternativeName(host_names(hosts)), False)
        certificate = draft.sign(self.key, hashes.SHA256()).public_bytes(_PEM)
        write_private(self._copy(name), certificate)
        write_private(self.folder / name / CERTIFICATE, certificate)
        write_private(self.folder / name / ROOT, self.root.public_bytes(_PEM))
        if role == PARTY and name not in self.roster.parties:
            self.roster.parties.append(name)
        for folder in (self.home, self.folder / name):
            self.roster.write(folder)

    def publish(self) -> None:
        """Bring the roster up to date in the identity folders that are still here."""
        for name in (AUTHORITY, COORDINATOR, *self.roster.parties):
            if (self.folder / name).is_dir():
                self.roster.write(self.folder / name)

    def _copy(self, name: str) -> Path:
        # In lower case, because some file systems would give "Ann" and "ann" one folder.
        return self.home / "issued" / f"{name.lower()}.pem"


def make_request(folder: Path, name: str) -> Path:
    """Make `folder / name`, with a key that stays there and a signing request to send away."""
    check_names([name])
    home = folder / name
    if (home / KEY).exists():
        raise InputError(f"{home / KEY} already exists; choose another folder")
    key = ec.generate_private_key(ec.SECP256R1())
    request = x509.CertificateSigningRequestBuilder().subject_name(_subject(name, PARTY))
    _write_key(home, key)
    write_private(home / REQUEST, request.sign(key, hashes.SHA256()).public_bytes(_PEM))
    return home


def read_request(path: Path) -> tuple[str, ec.EllipticCurvePublicKey]:
    """A request's name and key. Nothing else is taken, so it cannot claim a role or a host."""
    try:
        request = x509.load_pem_x509_csr(identity.read_small(path))
        key, names = request.public_key(), request.subject.get_attributes_for_oid
        name = str(names(NameOID.COMMON_NAME)[0].value)
    except InputError:
        raise
    except (ValueError, IndexError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError(f"{path} is not a PEM signing request with a name") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
        raise InputError(f"{path} must hold a P-256 key, as provision --request makes")
    if not request.is_signature_valid:
        raise InputError(f"{path} was not signed by the key that it holds")
    return name, key


def fingerprint(home: Path) -> str:
    """Of the key in an identity folder, for two people to compare over the telephone."""
    certified = (home / CERTIFICATE).exists()
    holder = identity.read_certificate(home / CERTIFICATE) if certified else None
    key = (holder or identity.read_key(home / KEY)).public_key()
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(key.public_bytes(*form)).digest()[:16].hex("-", 2)


def check_names(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if not re.fullmatch(NAME, name):
            raise InputError(
                f"{name[:80]!a} cannot name a party: use up to 63 ASCII letters, digits, dots, "
                "hyphens and underscores, starting with a letter or digit"
            )
        if name.lower() in (AUTHORITY, COORDINATOR):
            raise InputError(f"{name!r} is reserved and cannot name a party")
        if name.lower() in seen:
            raise InputError(f"the party {name!r} is named twice")
        seen.add(name.lower())


def host_names(hosts: Sequence[str]) -> list[x509.GeneralName]:
    names: list[x509.GeneralName] = []
    for host in hosts:
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host.strip("[]"))))
        except ValueError:
            if not re.fullmatch(r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*", host):
                raise InputError(
                    f"{host!r} is not a host name or an IP address; give it without a port"
                ) from None
            names.append(x509.DNSName(host))
    return names


def _subject(name: str, role: str) -> x509.Name:
    fields = {NameOID.ORGANIZATIONAL_UNIT_NAME: role, NameOID.COMMON_NAME: name}
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in fields.items()])


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: float
) -> x509.CertificateBuilder:
    now, root = datetime.datetime.now(datetime.UTC), subject == issuer
    usage = x509.KeyUsage(
        digital_signature=not root,
        key_cert_sign=root,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.BasicConstraints(root, 0 if root else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _write_key(folder: Path, key: ec.EllipticCurvePrivateKey) -> None:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_private(folder / KEY, key.private_bytes(_PEM, *plain))
