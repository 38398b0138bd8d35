import pytest

from tailgate.config import Address, ConfigError, Sources, load_secrets, load_settings

CLEAN = """\
# Zürich
listen: 127.0.0.1:8081
timeouts: {stall: 500ms, idle: 2m}
limits:
  body: 1MiB
pools:
  - name: qwen
    engine: vllm
    inject_usage: off
    timeouts: {idle: 30}
    replicas:
      - {url: "http://127.0.0.1:8000/v1", labels: {Zone-A: 1}}
"""
POOL = "pools: [{replicas: [http://127.0.0.1:1]%s}]\n"


@pytest.fixture
def load(tmp_path):
    def loaded(content, environ=None, **flags):
        path = tmp_path / "t.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(Sources(path, environ=environ or {}, **flags))

    return loaded


def test_a_file_is_read_with_its_units_and_a_pool_overrides_single_timeouts(load):
    settings = load(CLEAN)
    (pool,) = settings.pools
    timeouts = settings.timeouts_of(pool)
    assert (timeouts.stall, timeouts.idle, timeouts.connect) == (0.5, 30, 2)
    assert (settings.limits.body, pool.inject_usage) == (1 << 20, "off")
    assert (pool.replicas[0].known_as, pool.replicas[0].labels) == (
        *("127.0.0.1:8000", {"Zone-A": "1"}),
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace(" ", "\xa0"),
        "---\n" + CLEAN.rstrip(),
        CLEAN.replace("listen", "Listen").replace("vllm", "vLLM").replace("1MiB", "1 mib"),
        CLEAN.replace("inject_usage", "inject-usage"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


def test_flags_override_variables_which_override_the_file(load):
    environ = {
        "TAILGATE_LISTEN": "9000",
        "TAILGATE_ADMIN_LISTEN": "[::1]:9001",
        "TAILGATE_TIMEOUTS_STALL": "3s",
        "TAILGATE_RECORDS__RETENTION": "1d",
        "TAILGATE_ACCESS_LOG": "false",
        "TAILGATE_UPSTREAM": "http://127.0.0.1:1, http://127.0.0.1:2",
        "TAILGATE_PORT": "tcp://set-by-kubernetes",
    }
    settings = load(CLEAN, environ, listen="127.0.0.1:9002")
    assert (settings.listen.port, settings.admin_listen) == (9002, Address("::1", 9001))
    assert (settings.timeouts.stall, settings.timeouts.idle) == (3, 120)
    assert (settings.records.retention, settings.access_log) == (86400, False)
    assert (settings.pools[0].name, len(settings.pools[0].replicas)) == ("qwen", 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("timeouts: {stal: 2s}", "t.yaml: timeouts.stal: unknown key; did you mean stall?"),
        ("timeouts: {stall: soon}", "timeouts.stall: 'soon' is not a duration; write 500ms"),
        ("timeouts: {stall: 0}", "timeouts.stall: must be above zero"),
        ("timeouts: {stall: true}", "timeouts.stall: 'true' is not a duration"),
        ("records: {retention: 6M}", "records.retention: '6M' could be minutes or months"),
        ("access_log: !!bool maybe", "access_log: Input should be a valid boolean"),
        ("timeouts: 5", "timeouts: must be a section"),
        ("limits: {body: '1,5GB'}", "limits.body: '1,5GB' is not a size"),
        ("limits: {body: 64 MiB each}", "limits.body: '64 MiB each' is not a size"),
        ("limits: {body: 64 apples}", "limits.body: '64 apples' is not a size"),
        ("limits: {body: -1}", "limits.body: '-1' is not a size"),
        ("listen: nowhere", "listen: 'nowhere' is not HOST:PORT"),
        ("listen: 1\nListen: 2", "line 2: not valid YAML: Listen is set twice"),
        ("limits:\n\tbody: 1", "line 2: not valid YAML: indent with spaces"),
        ("just words", "must hold `key: value` lines"),
        ("", "pools: is empty"),
        ("tls: {cert: missing.pem, key: missing.pem}", "tls.cert: names no file"),
        ("pools: [{name: a}]", "pools[0].replicas: is empty"),
        ("pools: [{replicas: [{url: localhost:8000}]}]", "pools[0].replicas[0].url: is not an"),
        ("pools: [{replicas: [http://a, 'http://a:80/v1']}]", "two are called a:80"),
        (POOL % ", engine: tgi", "pools[0].engine: Input should be 'auto', 'vllm'"),
        (POOL % ", routes: [sleep]", "pools[0].routes[0]: 'sleep' must start with /"),
        (POOL % ", api_key_env: K" + "listen: 0.0.0.0:80", "pools[0].api_key_env: would let"),
        ("# はい。".encode("shift_jis"), "line 1: is not UTF-8 or cp1252"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
        ("a: &a [*a]", "aliases expand too far"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_key_and_the_fix(load, content, message):
    with pytest.raises(ConfigError) as raised:
        load(content)
    assert message in str(raised.value)
    assert "t.yaml" in str(raised.value)


def test_a_bad_flag_or_variable_is_named_instead_of_the_file(load):
    with pytest.raises(ConfigError, match=r"^TAILGATE_TIMEOUTS_IDLE: 'x' is not a duration"):
        load(CLEAN, {"TAILGATE_TIMEOUTS_IDLE": "x"})
    with pytest.raises(ConfigError, match=r"^--upstream: is not an http"):
        load(CLEAN, upstreams=("ftp://a",))


@pytest.mark.parametrize("guard", ["client_keys_env: KEYS", "allow_unauthenticated: true"])
def test_a_key_may_be_injected_on_a_public_address_when_guarded(load, guard):
    assert not load(f"{POOL % ', api_key_env: K'}listen: :80\n{guard}").listen.is_loopback


@pytest.mark.parametrize(
    "content",
    [
        POOL % ", api_key_env: sk-SECRET",
        POOL % ", api_key_env: sk_SECRET",
        POOL % ", api_key: SECRET",
        "pools: [{replicas: ['http://ann:SECRET@a']}]",
        "pools: [{replicas: ['http://a?key=SECRET']}]",
        "admin_token_env: 'SECRET",
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_without_being_quoted(load, content):
    with pytest.raises(ConfigError) as raised:
        load_secrets(load(content), {})
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("value", ["", " ", ",", "a\nb\x00"])
def test_client_keys_cannot_be_empty_by_accident(load, value):
    with pytest.raises(ConfigError, match="client_keys_env: the variable KEYS"):
        load_secrets(load(POOL % "" + "client_keys_env: KEYS"), {"KEYS": value})


def test_values_stay_as_they_were_written(load):
    labels = "{revision: 1.10, node: 0123, spot: true, since: 2026-01-02}"
    pools = f"pools: [{{name: 007, replicas: [{{url: 'http://a', labels: {labels}}}]}}]"
    settings = load(f"{pools}\ntimeouts: {{idle: 010}}")
    assert (settings.pools[0].name, settings.timeouts.idle) == ("007", 10)
    assert " ".join(settings.pools[0].replicas[0].labels.values()) == "1.10 0123 true 2026-01-02"


@pytest.mark.parametrize(
    ("written", "size"),
    [
        *[("512KiB", 512 << 10), ("64MiB", 64 << 20), ("1GB", 10**9), ("4096", 4096), (4096, 4096)],
        *[("64Mi", 64 << 20), ("2 gi", 2 << 30), ("64M", 64 * 10**6), ("1.5kB", 1500), ("9b", 9)],
    ],
)
def test_a_size_has_its_usual_meaning(written, size):
    sources = Sources(values={"limits": {"body": written}}, environ={})
    assert load_settings(sources, need_pools=False).limits.body == size


def test_a_mapping_takes_the_place_of_the_file_and_is_left_unchanged():
    values = {"timeouts": {"stall": "1s"}}
    environ = {"TAILGATE_CONFIG": "absent.yaml", "TAILGATE_TIMEOUTS_IDLE": "3s"}
    timeouts = load_settings(Sources(values=values, environ=environ), need_pools=False).timeouts
    assert (timeouts.stall, timeouts.idle) == (1, 3)
    assert values == {"timeouts": {"stall": "1s"}}
