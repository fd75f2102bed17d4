"""Bad URLs, and servers that refuse or do not answer."""

import shutil
import subprocess
from pathlib import Path

import pytest

import kvaudit as api
from tests.remote import servers
from tests.remote.captures import L2, SGLANG, VLLM, on

SECRET = "hunter2-61c9"


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:{SECRET}@127.0.0.1:1",
        f"rediss://ann:a/b#{SECRET}@127.0.0.1:1/2",
        f"redis://127.0.0.1:1?db=1&password={SECRET}",
        f"s3://key:{SECRET}@bucket",
        f"ann:{SECRET}@127.0.0.1:1/2",
    ],
)
def test_a_password_is_refused_wherever_its_url_is_given(kvaudit, url):
    runs = [
        kvaudit(*command)
        for command in (
            ("scan", url),
            ("scan", ".", "--requests", url),
            ("scan", ".", f"--events={url}"),
            ("rollback", url),
            ("purge", ".", url),
            ("hash", "vllm@0.31", "--requests", url),
        )
    ]
    Path("kvaudit.toml").write_text(f'requests = "{url}"\n')
    for run in (*runs, kvaudit("scan", ".")):
        assert (run.code, "REDISCLI_AUTH" in run.err, SECRET in run.words) == (2, True, False)
    for call in (api.scan, api.rollback, api.purge, lambda url: api.scan(".", events=Path(url))):
        with pytest.raises(api.InputError, match=r"^a URL holds a password"):
            call(url)


@pytest.mark.parametrize(
    "url",
    [
        "gs://bucket",
        "redis://",
        "redis://127.0.0.1:99999",
        "redis://127.0.0.1:1/x",
        "redis://a..b",
        "mooncake://127.0.0.1:0",
        "s3://b//x",
        "mooncake://127.0.0.1",
    ],
)
def test_a_malformed_url_is_bad_input(kvaudit, url):
    run = kvaudit("scan", url)
    assert (run.code, "URL" in run.err) == (2, True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:1"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:99999"),
        ("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:1/{SECRET} "),
        ("AWS_ACCESS_KEY_ID", f"{SECRET}\n"),
        ("AWS_SESSION_TOKEN", f"{SECRET}\r"),
        ("AWS_REGION", "us east"),
    ],
)
def test_a_malformed_setting_is_named_and_not_repeated(kvaudit, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    run = kvaudit("scan", "s3://bucket")
    assert (run.code, variable in run.err, SECRET in run.words) == (2, True, False)


def test_a_password_need_not_be_text(kvaudit, own_server, monkeypatch):
    store = own_server(servers.plain_redis())
    url = L2.into(store)
    store.client.config_set("requirepass", b"caf\xe9")
    monkeypatch.setenv("REDISCLI_AUTH", "caf\udce9")
    assert kvaudit("scan", url, *L2.evidence).code == 1


def test_options_that_do_not_fit_the_target(kvaudit, store):
    assert kvaudit("migrate", L2.into(store), *L2.upgrade, "--out", "new").code == 2
    assert kvaudit("scan", store.url, "--rate", 0).code == 2
    assert kvaudit("scan", ".", "--rate", 10).code == 2
    assert kvaudit("rollback", ".", "--journal", "elsewhere").code == 2


@pytest.mark.parametrize(
    "url",
    [
        "redis://127.0.0.1:{0}",
        "mooncake://127.0.0.1:{0}?http_port={0}",
        pytest.param("s3://bucket", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_is_down(kvaudit, url):
    run = kvaudit("scan", url.format(*servers.free_ports(1)), *L2.evidence)
    assert (run.code, "cannot be reached" in run.words) == (4, True)


def test_logins_and_permissions(kvaudit, own_server, monkeypatch):
    store = own_server(servers.plain_redis())
    L2.into(store)
    store.client.execute_command(
        "ACL", "SETUSER", "ann", "on", f">{SECRET}", "~*", "+@all", "-@write"
    )
    url = store.url.replace("//", "//ann@")
    monkeypatch.setenv("REDISCLI_AUTH", "mistyped")
    run = kvaudit("scan", url, *L2.evidence)
    assert (run.code, "refused the login" in run.words, "mistyped" in run.words) == (4, True, False)

    monkeypatch.setenv("REDISCLI_AUTH", SECRET)
    run = kvaudit("migrate", url, *L2.migration)
    assert (run.code, "lacks permission" in run.words, store.dump()) == (4, True, L2.objects)
    run = kvaudit("scan", url, *L2.evidence)
    assert (run.code, "half-migrated" in run.words) == (1, False)

    store.client.execute_command("ACL", "SETUSER", "ann", "+@write")
    assert kvaudit("migrate", url, *L2.migration).code == 0
    assert not [f for f in Path().rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_checks_the_certificate_and_its_host(kvaudit, own_server, monkeypatch, tmp_path):
    pem, (port,) = tmp_path / "server.pem", servers.free_ports(1)
    request = (
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    pem.write_bytes(subprocess.check_output([*request.split(), "-keyout", "-"]))
    tls = "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem
    L2.into(own_server(servers.plain_redis(*tls, "--tls-auth-clients", "no")))
    assert "not trusted" in kvaudit("scan", f"rediss://127.0.0.1:{port}", *L2.evidence).words
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    assert kvaudit("scan", f"rediss://127.0.0.1:{port}", *L2.evidence).code == 1
    assert "not trusted" in kvaudit("scan", f"rediss://localhost:{port}", *L2.evidence).words


def test_a_full_redis_with_other_types_is_migrated(kvaudit, own_server):
    store = own_server(servers.plain_redis())
    url, odd = L2.into(store), f"acme/tiny-llm@02000200@{'0' * 64}"
    store.client.rpush(odd, "job")
    store.client.set(b"\xff\n", "binary")
    store.client.config_set("maxmemory", 1)
    run = kvaudit("migrate", url, *L2.migration)
    assert (run.code, "another process" in run.words) == (0, False)
    assert (store.client.delete(odd), store.client.delete(b"\xff\n")) == (1, 1)
    assert store.live() == L2.migrated


@on("cluster")
def test_a_full_cluster_says_so_and_a_rerun_finishes(kvaudit, store):
    url = L2.into(store)
    store.client.config_set("maxmemory", 1, target_nodes="all")
    run = kvaudit("migrate", url, *L2.migration)
    store.client.config_set("maxmemory", 0, target_nodes="all")
    assert (run.code, "is full" in run.words, store.dump()) == (4, True, L2.objects)
    assert kvaudit("migrate", url, *L2.migration).code == 0
    assert store.live() == L2.migrated


@on("s3")
def test_s3_refusals_are_no_empty_cache(kvaudit, store, monkeypatch):
    assert "does not exist" in kvaudit("scan", "s3://no-such-bucket", *VLLM.evidence).words
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    run = kvaudit("scan", store.url, *VLLM.evidence)
    assert (run.code, "refused access" in run.words, SECRET in run.words) == (4, True, False)


@pytest.mark.engines
def test_mooncake_names_with_commas_have_sizes(own_server, monkeypatch):
    store = own_server(servers.start_mooncake())
    monkeypatch.setenv("LD_PRELOAD", store.env["LD_PRELOAD"])
    store.load({name.replace("acme", "a,b"): data for name, data in SGLANG.objects.items()})
    assert api.scan(store.url).inventory.bytes == 256 * SGLANG.truth["entries"]["total"]
