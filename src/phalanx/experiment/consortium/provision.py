"""Making and changing a consortium's identities."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from phalanx.core.errors import InputError
from phalanx.runners.network import authority
from phalanx.runners.network.identity import AUTHORITY, COORDINATOR


def provision(
    folder: str | PathLike[str],
    host: str | Sequence[str] = (),
    parties: str | Sequence[str] = (),
    *,
    request: str | None = None,
    sign: Sequence[str | PathLike[str]] = (),
    revoke: str | Sequence[str] = (),
    days: float = 365,
) -> list[Path]:
    """Write identity folders in `folder`, and return them. The first call makes the authority.

    Args:
        host: The names or addresses by which parties reach the coordinator.
        parties: Those whose whole identities, keys included, are to be made here.
        request: On a party's own machine: its name, for a key to keep and a request to send.
        sign: Such requests, to certify.
        revoke: Members whose certificates are revoked first, so that they can be replaced.
        days: How long new certificates last.
    """
    folder = Path(folder)
    hosts, parties, revoke = ([x] if isinstance(x, str) else x for x in (host, parties, revoke))
    if bool(request) == bool(hosts or parties or sign or revoke):
        raise InputError(
            "give --host and --parties, --sign or --revoke; or, on a party's own machine, "
            "--request alone"
        )
    if request:
        return [authority.make_request(folder, request)]

    # Whatever can be refused is refused before anything is written.
    requests = [authority.read_request(Path(path)) for path in sign]
    names = [*parties, *(name for name, _ in requests)]
    authority.check_names(names)
    authority.host_names(hosts)
    if not 0 < days <= authority.LIFETIME_DAYS:
        raise InputError(f"--days must be above 0 and at most {authority.LIFETIME_DAYS}: {days:g}")
    if hosts and not revoke and not (folder / AUTHORITY).exists():
        authority.Authority.create(folder)
    issuer = authority.Authority(folder, days)
    names = [COORDINATOR, *names] if hosts else names
    issuer.check_vacant([name for name in names if name not in revoke])

    if revoke:
        issuer.revoke(revoke)
    if hosts:
        issuer.issue(COORDINATOR, hosts)
    for name in parties:
        issuer.issue(name)
    for name, key in requests:
        issuer.sign(name, key)
    issuer.publish()
    return [folder / name for name in names]
