"""A member's identity folder, and the certificates by which members know each other."""

import datetime
import os
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from pydantic import BaseModel, ValidationError

from phalanx.core.errors import InputError

FORMAT_VERSION = 1
COORDINATOR, PARTY, AUTHORITY = "coordinator", "party", "authority"
KEY, CERTIFICATE, ROOT, ROSTER = "key.pem", "certificate.pem", "authority.pem", "consortium.json"

_LARGEST_FILE = 4 * 2**20
_ECDSA = ec.ECDSA(hashes.SHA256())


class Roster(BaseModel):
    """The content of `consortium.json`."""

    format_version: int = FORMAT_VERSION
    parties: list[str]
    """Those in good standing, in the order in which they were provisioned."""
    revoked: list[str]
    """Serial numbers of certificates, in hexadecimal."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / ROSTER
        try:
            roster = cls.model_validate_json(read_small(path).decode("utf-8-sig"))
        except (ValidationError, UnicodeDecodeError):
            raise InputError(f"{path} is damaged; copy it again from the authority") from None
        if roster.format_version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer version of Phalanx")
        return roster

    def write(self, folder: Path) -> None:
        write_private(folder / ROSTER, self.model_dump_json(indent=2).encode() + b"\n")


@dataclass(frozen=True)
class Member:
    """Whom a certificate names."""

    name: str
    role: str
    serial: str

    @classmethod
    def of(cls, certificate: x509.Certificate) -> Self:
        name, role = (
            "".join(str(field.value) for field in certificate.subject.get_attributes_for_oid(oid))
            for oid in (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)
        )
        return cls(name, role, f"{certificate.serial_number:x}")


class Identity:
    """An opened identity folder. Refuses one that cannot work, with the reason."""

    def __init__(self, folder: Path, role: str) -> None:
        self.folder = folder
        if not (folder / CERTIFICATE).exists():
            raise InputError(
                f"{folder} is not an identity folder: it has no {CERTIFICATE}; "
                "make one with phalanx provision"
            )
        self.certificate = read_certificate(folder / CERTIFICATE)
        self.root = read_certificate(folder / ROOT)
        self.key = read_key(folder / KEY)
        self.member = Member.of(self.certificate)
        self.roster = Roster.read(folder)
        self._roster_stamp = self._stamp()
        if self.member.role != role:
            raise InputError(f"{folder} is the identity of a {self.member.role}, not of a {role}")
        if self.key.public_key() != self.certificate.public_key():
            raise InputError(f"{folder / KEY} does not belong to {folder / CERTIFICATE}")
        if flaw := self._flaw(self.certificate):
            raise InputError(f"{folder / CERTIFICATE} {flaw}")

    def context(self, listening: bool) -> ssl.SSLContext:
        """TLS 1.3 that trusts this consortium's authority alone, and demands a certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.hostname_checks_common_name = False
        if listening:
            context.num_tickets = 0  # A resumed session would skip the certificate's checks.
        context.load_verify_locations(cadata=_der(self.root))
        try:
            context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY)
        except OSError:
            raise InputError(
                f"OpenSSL cannot read {CERTIFICATE} or {KEY} in {self.folder}; copy them unchanged"
            ) from None
        return context

    def refresh(self) -> bool:
        """Read the roster again if its file has changed; says whether it had."""
        stamp, self._roster_stamp = self._roster_stamp, self._stamp()
        if stamp != self._roster_stamp:
            self.roster = Roster.read(self.folder)
        return stamp != self._roster_stamp

    def is_revoked(self, member: Member) -> bool:
        return member.serial in self.roster.revoked

    def sign(self, message: bytes) -> bytes:
        """This member's certificate and its signature of `message`."""
        signature = self.key.sign(message, _ECDSA)
        return bytes([len(signature)]) + signature + _der(self.certificate)

    def signer_of(self, message: bytes, proof: bytes) -> Member | None:
        """The member in good standing whose `sign(message)` gave `proof`, if there is one."""
        try:
            signature, rest = proof[1 : 1 + proof[0]], proof[1 + proof[0] :]
            certificate = x509.load_der_x509_certificate(rest)
            key = certificate.public_key()
            if self._flaw(certificate) or not isinstance(key, ec.EllipticCurvePublicKey):
                return None
            key.verify(signature, message, _ECDSA)
        except (
            IndexError,
            ValueError,
            InvalidSignature,
            UnsupportedAlgorithm,
            x509.InvalidVersion,
        ):
            return None
        return Member.of(certificate)

    def _flaw(self, certificate: x509.Certificate) -> str | None:
        try:
            certificate.verify_directly_issued_by(self.root)
        except (ValueError, TypeError, InvalidSignature):
            return "was issued by another authority"
        now = datetime.datetime.now(datetime.UTC)
        if now > certificate.not_valid_after_utc:
            return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        if now < certificate.not_valid_before_utc:
            return "is not valid yet; check this machine's clock"
        return "has been revoked" if self.is_revoked(Member.of(certificate)) else None

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = (self.folder / ROSTER).stat()
        except OSError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size


@dataclass(frozen=True)
class Signer:
    """Lets parties authenticate what they pass to each other through the coordinator."""

    identity: Identity
    run: str
    names: tuple[str, ...]

    def sign(self, message: bytes) -> bytes:
        party = self.names.index(self.identity.member.name)
        return self.identity.sign(self._bound(party, message))

    def verify(self, party: int, message: bytes, proof: bytes) -> bool:
        """Whether party number `party` signed `message` in this run."""
        if not 0 <= party < len(self.names):
            return False
        member = self.identity.signer_of(self._bound(party, message), proof)
        return member is not None and (member.role, member.name) == (PARTY, self.names[party])

    def _bound(self, party: int, message: bytes) -> bytes:
        return f"phalanx\n{self.run}\n{','.join(self.names)}\n{party}\n".encode() + message


def read_certificate(path: Path) -> x509.Certificate:
    content = read_small(path)
    try:
        return x509.load_pem_x509_certificate(content)
    except (ValueError, x509.InvalidVersion):
        raise InputError(f"{path} is not a PEM certificate") from None


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    content = read_small(path)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise InputError(f"{path} can be read by other users; run: chmod 600 {path}")
    try:
        key = serialization.load_pem_private_key(content, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is not an unencrypted elliptic-curve key in PEM form")
    return key


def write_private(path: Path, content: bytes) -> None:
    """Replace a file whole. It and any new folder are their owner's alone."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_small(path: Path) -> bytes:
    """A certificate, key, request or roster."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise InputError(f"{path} is above the limit of {_LARGEST_FILE // 2**20} MiB")
    return content


def _der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.DER)
