"""Identities: making, requesting, signing and revoking them, and opening damaged ones."""

import json
import re
import shutil
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

import phalanx
from phalanx.runners.network.authority import Authority
from phalanx.runners.network.identity import Identity, Signer
from tests.problems import classification


@pytest.fixture
def ids(tmp_path):
    phalanx.provision(tmp_path / "ids", ["hub.test", "127.0.0.1"], ["ann", "bob"])
    return tmp_path / "ids"


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_everything_is_its_owners_alone(ids):
    assert {path.name for path in ids.iterdir()} == {"authority", "coordinator", "ann", "bob"}
    assert {path.stat().st_mode & 0o077 for path in ids.rglob("*")} == {0}
    assert len({path.read_bytes() for path in ids.rglob("key.pem")}) == 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_openssl_accepts_each_certificate_for_its_purpose_only(ids):
    def verifies(name, *options):
        command = ["openssl", "verify", "-x509_strict", "-CAfile", ids / "ann/authority.pem"]
        command += [*options, ids / name / "certificate.pem"]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert verifies("coordinator", "-purpose", "sslserver", "-verify_hostname", "hub.test")
    assert verifies("ann", "-purpose", "sslclient")
    assert not verifies("coordinator", "-purpose", "sslclient")
    assert not verifies("ann", "-verify_hostname", "hub.test")


def test_a_party_that_keeps_its_key(consortium, command, tmp_path):
    asked = command("provision", "mine", "--request", "fay")
    signed = command("provision", consortium.identities, "--sign", "mine/fay/request.pem")
    assert len({re.search(r"for the key (\S+)", done.stdout)[1] for done in (asked, signed)}) == 1
    assert not (consortium.identities / "fay/key.pem").exists()
    shutil.copytree(consortium.identities / "fay", "mine/fay", dirs_exist_ok=True)

    consortium.serve({"rounds": 2}, parties=["fay"])
    consortium.join("fay", classification()[0], identity=tmp_path / "mine/fay")
    assert consortium.result().summary["network"]["parties"][0]["replies"] == 2


def request(path, name, curve=ec.SECP256R1):
    """One that also asks to be a coordinator and an authority."""
    fields = {NameOID.COMMON_NAME: name, NameOID.ORGANIZATIONAL_UNIT_NAME: "coordinator"}
    subject = x509.Name([x509.NameAttribute(*field) for field in fields.items()])
    draft = (
        x509.CertificateSigningRequestBuilder(subject)
        .add_extension(x509.BasicConstraints(True, None), True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("hub.test")]), False)
    )
    signed = draft.sign(ec.generate_private_key(curve()), hashes.SHA256())
    path.write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    return path


def test_a_request_gets_a_partys_certificate_whatever_it_asks_for(ids, tmp_path):
    phalanx.provision(ids, sign=[request(tmp_path / "r.pem", "cy")])
    certificate = x509.load_pem_x509_certificate((ids / "cy/certificate.pem").read_bytes())
    assert certificate.subject.rfc4514_string() == "CN=cy,OU=party"
    extensions = {type(extension.value): extension.value for extension in certificate.extensions}
    assert not extensions[x509.BasicConstraints].ca
    assert x509.SubjectAlternativeName not in extensions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --host and --parties"),
        ("--request cy --parties dee", "--request alone"),
        ("--request ann", "already exists"),
        ("--parties cy,../up", "cannot name a party"),
        ("--parties cy,Coordinator", "reserved"),
        ("--parties cy,CY", "named twice"),
        ("--parties cy,ann", "add --revoke ann"),
        ("--parties cy,Ann", "already has a valid certificate"),
        ("--host hub.test", "add --revoke coordinator"),
        ("--revoke coordinator --host hub.test:7443", "without a port"),
        ("--revoke ann --parties cy --days 0", "--days"),
        ("--revoke ann,bbo", "did you mean 'bob'"),
        ("--parties cy --sign none.pem", "No such file"),
        ("--parties cy --sign ids/ann/certificate.pem", "not a PEM signing request"),
        ("--sign coordinator.pem", "reserved"),
        ("--sign ann.pem", "already has a valid certificate"),
        ("--sign curve.pem", "P-256"),
    ],
)
def test_bad_input_changes_nothing(ids, command, tmp_path, arguments, message):
    for name in ("coordinator", "ann"):
        request(tmp_path / f"{name}.pem", name)
    request(tmp_path / "curve.pem", "cy", ec.SECP384R1)
    before = content(tmp_path)
    done = command("provision", "ids", *arguments.split())
    assert (done.returncode, content(tmp_path)) == (2, before)
    assert message in done.stderr


def test_an_authority_needs_a_host_and_an_empty_folder(command, tmp_path):
    assert "holds no authority" in command("provision", "new", "--parties", "ann").stderr
    (tmp_path / "notes.txt").touch()
    assert "not empty" in command("provision", ".", "--host", "hub.test").stderr


def test_replacing_a_certificate_revokes_the_old_one(ids, command, tmp_path):
    old = Identity(shutil.copytree(ids / "ann", tmp_path / "old"), "party")
    proof = Signer(old, "run", ("ann", "bob")).sign(b"key")

    def believed(run="run", party=0, message=b"key"):
        return Signer(Identity(ids / "bob", "party"), run, ("ann", "bob")).verify(
            party, message, proof
        )

    assert believed()
    assert not any([believed(run="other"), believed(party=1), believed(message=b"other")])
    assert command("provision", "ids", "--revoke", "ann", "--parties", "ann").returncode == 0
    assert not believed()
    assert Identity(ids / "ann", "party").member.serial != old.member.serial
    assert json.loads((ids / "coordinator/consortium.json").read_text())["revoked"] == [
        old.member.serial
    ]


def test_a_roster_of_format_1_is_read_and_a_later_one_refused(ids):
    path = ids / "ann/consortium.json"
    path.write_text('{"format_version": 1, "parties": ["ann", "bob"], "revoked": ["1f"]}')
    roster = Identity(ids / "ann", "party").roster
    assert (roster.parties, roster.revoked) == (["ann", "bob"], ["1f"])
    path.write_text(path.read_text().replace(": 1,", ": 2,"))
    with pytest.raises(phalanx.InputError, match="newer version"):
        Identity(ids / "ann", "party")


def with_carriage_returns(ids):
    path = ids / "ann/certificate.pem"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))


def foreign(ids):
    phalanx.provision(ids.parent / "other", "hub.test")
    shutil.copy(ids.parent / "other/coordinator/authority.pem", ids / "ann")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ids: (ids / "ann/key.pem").chmod(0o644), "chmod 600"),
        (lambda ids: (ids / "ann/key.pem").write_text("key"), "not an unencrypted"),
        (lambda ids: (ids / "ann/certificate.pem").unlink(), "not an identity folder"),
        (lambda ids: (ids / "ann/certificate.pem").write_text(""), "not a PEM certificate"),
        (lambda ids: (ids / "ann/consortium.json").write_text("{"), "damaged"),
        (lambda ids: (ids / "ann/consortium.json").write_text("{}"), "damaged"),
        (lambda ids: (ids / "ann/authority.pem").write_bytes(bytes(2**23)), "above the limit"),
        (lambda ids: shutil.copy(ids / "bob/key.pem", ids / "ann"), "does not belong"),
        (lambda ids: Authority(ids, days=-0.5).issue("ann"), "expired on"),
        (with_carriage_returns, "copy them unchanged"),
        (foreign, "another authority"),
        (
            lambda ids: shutil.copytree(ids / "coordinator", ids / "ann", dirs_exist_ok=True),
            "not of a party",
        ),
    ],
)
def test_an_identity_that_cannot_work(ids, damage, message):
    damage(ids)
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.join("127.0.0.1:1", identity=ids / "ann", data="builtin:iris", out=ids / "out")


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"], ids=["CRLF", "byte-order mark"])
def test_an_identity_that_went_through_a_windows_editor(ids, start):
    for path in (ids / "ann").iterdir():
        path.write_bytes(start + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Identity(ids / "ann", "party").context(listening=False).cert_store_stats()["x509"] == 1
