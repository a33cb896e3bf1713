"""A certificate is accepted exactly where libpq accepts it. Each verdict is checked against libpq's own."""

import ipaddress
import signal
import subprocess
from datetime import datetime, timedelta, timezone

import psycopg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import onceward as ow
from postgres import Postgres, url

HOST = "dbhost.yourdomain.com"
MODES = ["require", "verify-ca", "verify-full"]
NOW, DAY = datetime.now(timezone.utc), timedelta(days=1)
PEM = serialization.Encoding.PEM
ONLY_TLS = "hostssl all ada all cert\nhostssl all all all scram-sha-256\nlocal all all scram-sha-256"


class Made:
    """A certificate and its key. With no `by`, it signs itself."""

    def __init__(self, name, *extensions, by=None, until=NOW + DAY, key=None):
        self.key, self.name = (
            key or ec.generate_private_key(ec.SECP256R1()),
            x509.Name.from_rfc4514_string(f"CN={name}"),
        )
        by, serial = by or self, x509.random_serial_number()
        builder = x509.CertificateBuilder(by.name, self.name, self.key.public_key(), serial, NOW - 9 * DAY, until)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.UnrecognizedExtension))
        self.certificate = builder.sign(by.key, hashes.SHA256())
        self.pem = self.certificate.public_bytes(PEM).decode()
        self.key_pem = self.key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()

    def revoking(self, *revoked, until=NOW + DAY):
        builder = x509.CertificateRevocationListBuilder(self.name, NOW - 9 * DAY, until)
        for it in revoked:
            entry = x509.RevokedCertificateBuilder(it.certificate.serial_number, NOW - DAY)
            builder = builder.add_revoked_certificate(entry.build())
        return (
            builder.add_extension(x509.CRLNumber(1), False).sign(self.key, hashes.SHA256()).public_bytes(PEM).decode()
        )


def authority(name, *extensions, below=None, **more):
    return Made(name, x509.BasicConstraints(True, below), *extensions, **more)


def names(*all):
    return x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address(it)) if it[0].isdigit() else x509.DNSName(it) for it in all]
    )


def usage(signs_data=False, signs_certificates=False):
    return x509.KeyUsage(signs_data, False, False, False, False, signs_certificates, True, False, False)


class Database(Postgres):
    def show(self, chain, key, *, rules=ONLY_TLS, clients="", settings=""):
        """From now on it shows this chain, and takes the clients' certificates that lead to `clients`."""
        self.write("data/server.crt", chain)
        self.write("data/server.key", key)
        self.write("data/pg_hba.conf", rules)
        self.write("data/clients.crt", clients or chain)
        self.write("data/postgresql.auto.conf", f"ssl = on\nssl_ca_file = 'clients.crt'\n{settings}")
        self.process.send_signal(signal.SIGHUP)

    def takes(self, roots=None, **settings):
        """Whether we get in, which must be as it is for libpq. Why we did not is left in `refusal`."""
        settings = {"host": HOST, "hostaddr": "127.0.0.1"} | settings
        settings |= {"sslrootcert": self.write("roots.crt", roots)} if roots else {}
        name = url(self.port, **{key: value for key, value in settings.items() if value})
        verdicts = []
        for connect, error in [(psycopg.connect, psycopg.OperationalError), (ow.Runtime, ow.OncewardError)]:
            try:
                connect(name).close()
                verdicts.append(True)
            except error as refusal:
                self.refusal = str(refusal)
                verdicts.append(False)
        assert verdicts[0] == verdicts[1], (settings, verdicts, self.refusal)
        return verdicts[1]

    def modes(self, roots, **settings):
        return [mode for mode in MODES if self.takes(roots, sslmode=mode, **settings)]


@pytest.fixture(scope="module")
def shared():
    with Database() as database:
        database.sql("CREATE ROLE ada LOGIN SUPERUSER")
        yield database


@pytest.fixture
def database(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(shared.folder / "keys"))
    return shared


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """Reads the files that the recipes in the PostgreSQL manual's "Creating Certificates" make."""
    folder = tmp_path_factory.mktemp("manual")

    def openssl(command):
        done = subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True, text=True)
        return done.stdout

    def issue(file, name, how):
        openssl(f"req -new -nodes -text -out {file}.csr -keyout {file}.key -subj /CN={name}")
        openssl(f"x509 -req -in {file}.csr -text -days 365 {how} -out {file}.crt")

    def issue_version_1(file, name, by):
        issue(file, name, f"-CA {by}.crt -CAkey {by}.key -CAcreateserial")
        # From OpenSSL 3.2 on, the recipe gives version 3.
        if "Version: 1" not in openssl(f"x509 -in {file}.crt -text"):
            openssl(f"req -x509v1 -config empty -in {file}.csr -CA {by}.crt -CAkey {by}.key -out {file}.crt")
        assert "Version: 1" in openssl(f"x509 -in {file}.crt -text")

    (folder / "empty").touch()
    (folder / "ca.cnf").write_text("[v3_ca]\nbasicConstraints = critical,CA:true\nsubjectKeyIdentifier = hash")
    as_authority = "-extfile ca.cnf -extensions v3_ca"
    openssl(f"req -new -x509 -days 365 -nodes -text -out alone.crt -keyout alone.key -subj /CN={HOST}")
    issue("root", "root.yourdomain.com", f"{as_authority} -signkey root.key")
    issue("middle", "intermediate.yourdomain.com", f"{as_authority} -CA root.crt -CAkey root.key -CAcreateserial")
    issue_version_1("server", HOST, "root")
    issue_version_1("far", HOST, "middle")
    issue_version_1("ada", "ada", "root")
    return lambda *files: "".join((folder / file).read_text() for file in files)


class TestTheManualsRecipes:
    @pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
    @pytest.mark.parametrize(
        ("chain", "roots"),
        [("alone", "alone"), ("server", "root"), ("far middle", "root"), ("far", "root middle")],
    )
    def test_each_is_accepted_for_its_own_root_and_name_only(self, database, manual, chain, roots, version):
        own, roots = (manual(*(f"{it}.crt" for it in files.split())) for files in (chain, roots))
        database.show(own, manual(f"{chain.split()[0]}.key"), settings=f"ssl_max_protocol_version = '{version}'")
        assert database.takes() and database.takes(sslmode="require", channel_binding="require")
        assert database.modes(roots) == MODES
        assert database.modes(roots, host="other.yourdomain.com") == ["require", "verify-ca"]
        assert "is not for other.yourdomain.com" in database.refusal
        assert database.modes(authority("stranger").pem) == []
        assert "does not lead to a trusted root" in database.refusal

    def test_a_root_with_the_same_name_and_another_key_is_no_use(self, database, manual):
        for own, name in [("server", "root.yourdomain.com"), ("alone", HOST)]:
            database.show(manual(f"{own}.crt"), manual(f"{own}.key"))
            assert database.modes(authority(name).pem) == []

    def test_a_client_signs_in_with_one_that_is_named_or_in_the_usual_place(self, database, manual, tmp_path):
        database.show(manual("server.crt"), manual("server.key"), clients=manual("root.crt"))
        (usual := tmp_path / ".postgresql").mkdir()
        assert not database.takes(user="ada", sslmode="require")
        for file, text in [("postgresql.crt", "ada.crt"), ("postgresql.key", "ada.key"), ("wrong.key", "far.key")]:
            (usual / file).write_text(manual(text))
            (usual / file).chmod(0o600)
        assert database.takes(user="ada", sslmode="require")
        assert not database.takes(user="ada", sslmode="require", sslcertmode="disable")
        usual = usual.rename(tmp_path / "moved")
        named = {"user": "ada", "sslmode": "require", "sslcert": usual / "postgresql.crt"}
        assert database.takes(**named, sslkey=usual / "postgresql.key")
        assert not database.takes(**named, sslkey=usual / "wrong.key")
        assert "not the key of the certificate" in database.refusal


def test_a_chain_is_held_to_all_that_libpq_holds_it_to(database):
    def under(root, *extensions, **more):
        return [Made(HOST, *extensions, by=root, **more)], root

    def through(root, middle):
        return [Made(HOST, by=middle), middle], root

    def only(domain):
        return x509.NameConstraints([x509.DNSName(domain)], None)

    root, short = authority("root"), authority("short", below=0)
    middle, alone = authority("middle", by=root), Made(HOST)
    for_clients = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])
    good = {
        "plain": under(root, names(HOST), usage(signs_data=True)),
        "a server that calls itself an authority": under(root, x509.BasicConstraints(True, None)),
        "its own root, and no authority": ([alone], alone),
        "within the root's names": under(authority("root", only("yourdomain.com"))),
        "right under a root that allows no more": under(short),
    }
    bad = {
        "expired": under(root, until=NOW - DAY),
        "its own root, and expired": ([expired := Made(HOST, until=NOW - DAY)], expired),
        "its own root, made again with the same key": ([Made(HOST, key=alone.key)], alone),
        "for clients": under(root, for_clients),
        "with a key that is not for TLS": under(root, usage()),
        "with an unknown critical extension": under(
            root, x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\5\0")
        ),
        "an expired root": under(authority("root", until=NOW - DAY)),
        "a root that is no authority": under(Made("root", x509.BasicConstraints(False, None))),
        "a root that may not sign certificates": under(authority("root", usage(signs_data=True))),
        "a root for clients": under(authority("root", for_clients)),
        "outside the root's names": under(authority("root", only("example.com"))),
        "too far under its root": through(short, authority("middle", by=short)),
        "through one that is no authority": through(root, Made("middle", by=root)),
        "through one that may not sign": through(root, authority("middle", usage(signs_data=True), by=root)),
        "with no root, though its issuer is trusted": through(middle, middle),
        "with a link missing": ([Made(HOST, by=middle)], root),
    }
    for case, (chain, trusted) in (good | bad).items():
        database.show("".join(it.pem for it in chain), chain[0].key_pem)
        assert database.takes(trusted.pem, sslmode="verify-full") == (case in good), case
        assert database.takes(sslmode="require"), case


def test_names_are_matched_by_libpqs_rules(database):
    root = authority("root")
    hosts = [HOST, HOST.upper(), "a.b.yourdomain.com", "yourdomain.com", "127.0.0.1"]
    for common, others, expected in [
        ("*.yourdomain.com", [], hosts[:2]),
        ("db*.yourdomain.com", [], []),
        ("127.0.0.1", [], ["127.0.0.1"]),
        ("127.0.0.1", ["yourdomain.com"], ["yourdomain.com", "127.0.0.1"]),
        ("127.0.0.1", ["127.0.0.2"], []),
        (HOST, ["*.b.yourdomain.com"], ["a.b.yourdomain.com"]),
        (HOST, ["127.0.0.1"], [*hosts[:2], "127.0.0.1"]),
    ]:
        own = Made(common, *([names(*others)] if others else []), by=root)
        database.show(own.pem, own.key_pem)
        assert [it for it in hosts if database.takes(root.pem, sslmode="verify-full", host=it)] == expected


def test_the_systems_authorities_are_trusted_only_together_with_the_name(database, monkeypatch):
    own = Made(HOST, by=(root := authority("root")))
    database.show(own.pem, own.key_pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(database.write("system.crt", root.pem)))
    assert database.takes(sslrootcert="system") and not database.takes(sslrootcert="system", host="example.com")
    # With no file of roots libpq gives up, and we use the system's.
    named = {"sslmode": "verify-ca", "hostaddr": "127.0.0.1"}
    ow.Runtime(url(database.port, host=HOST, **named)).close()
    with pytest.raises(ow.StoreError, match="is not for example"):
        ow.Runtime(url(database.port, host="example.com", **named))


def test_a_revoked_certificate_is_refused(database, tmp_path):
    own = Made(HOST, by=(root := authority("root")))
    database.show(own.pem, own.key_pem)
    (folder := tmp_path / ".postgresql").mkdir()
    for revoked, is_taken in [
        (root.revoking(Made("other", by=root)), True),
        (root.revoking(until=NOW - DAY), False),
        (authority("stranger").revoking(), False),
        (root.revoking(own), False),
    ]:
        (folder / "list.crl").write_text(revoked)
        assert database.takes(root.pem, sslmode="verify-ca", sslcrl=folder / "list.crl") == is_taken
    subprocess.run(["openssl", "rehash", folder], check=True)
    assert not database.takes(root.pem, sslmode="verify-ca", sslcrldir=folder) and "Revoked" in database.refusal
    assert database.takes(root.pem, sslmode="verify-ca")
    (folder / "list.crl").rename(folder / "root.crl")
    assert not database.takes(root.pem, sslmode="verify-ca")


def test_only_the_weak_modes_and_a_socket_go_without_tls(database):
    own, stranger = Made(HOST), authority("stranger").pem
    database.show(own.pem, own.key_pem)
    assert not database.takes(sslmode="disable") and database.takes(sslmode="allow")
    assert not database.takes(stranger, sslmode="prefer")
    assert database.takes(stranger, sslmode="verify-full", host=database.folder, hostaddr=None)
    assert not database.takes(sslmode="require", sslrootcert="system") and "verify-full" in database.refusal
    assert not database.takes(sslrootcert="system")

    database.show(own.pem, own.key_pem, rules="hostnossl all all all scram-sha-256")
    assert database.takes(sslmode="prefer") and database.takes(stranger, sslmode="prefer")
    assert not any(database.takes(**it) for it in [{"sslmode": "require"}, {"requiressl": "1"}, {"ssl": "true"}])


def test_the_versions_of_tls_can_be_limited(database):
    own = Made(HOST)
    for server, client, other in [("max", "min", "TLSv1.3"), ("min", "max", "TLSv1.2")]:
        version = "TLSv1.2" if other == "TLSv1.3" else "TLSv1.3"
        database.show(own.pem, own.key_pem, settings=f"ssl_{server}_protocol_version = '{version}'")
        assert database.takes(sslmode="require", **{f"ssl_{client}_protocol_version": version})
        assert not database.takes(sslmode="require", **{f"ssl_{client}_protocol_version": other})
