import pickle

import pytest

from command_line import call, error_of
from oocgbm import ParameterError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm_storage.remote.credentials import conceal, reveal


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://AKID:hush/hush+1@bucket/a.csv", "s3://bucket/a.csv"),
        ("ftp://me:hu@sh@host:21/a", "ftp://host:21/a"),
        ("ftp://me:hu?s#h@host/a", "ftp://host/a"),
        ("https://hush@host/a.csv?hush", "https://host/a.csv"),
        ("az://box/a.csv?sv=1&sig=hush/hush,1", "az://box/a.csv"),
        ("a.csv,s3://k:hush@b/c,https://h/d?t=hush", "a.csv,s3://b/c,https://h/d"),
        ("simplecache::s3://k:hush@b/c", "simplecache::s3://b/c"),
        ("s3://bucket/part-?/year=2024/me@home.csv", None),
        ("https://host:8443/me@home.csv", None),
        ("abfs://box@account.dfs.core.windows.net/a", None),
        ("C:/me:too@home?a=1", None),
    ],
)
def test_urls_are_shown_without_credentials(text, shown):
    concealed = pickle.loads(pickle.dumps(conceal(text)))
    assert (concealed, reveal(concealed)) == (shown or text, text)


def test_options_are_json_or_pairs_and_reach_only_their_protocols():
    expected = {"anon": False, "secret": "0123,4", "key": "12", "config_kwargs": {"read_timeout": 2.5}}
    pairs = "anon=false,secret=0123,4, key=12,config_kwargs.read_timeout=2.5,https.headers.A=b,gcs.token=anon"
    options = Params.parse({"storage_options": pairs}).storage_options
    assert options.for_protocol("s3") == expected
    assert options.for_protocol("gcs") == expected | {"token": "anon"}
    assert options.for_protocol("https") == {"headers": {"A": "b"}}
    assert Params.parse({"storage_options": '{"anon": true}'}).storage_options == {"anon": True}


def test_parameters_and_paths_print_no_credential_and_keep_them():
    url = "ftp://me:hu,sh@host/a"
    params = Params.parse({"storage_options": {"secret": "hu,sh"}, "valid": f"b.csv,{url}", "report": url})
    path = locate(params.valid[1], params)
    assert params.valid == ("b.csv", "ftp://host/a")
    assert "hu,sh" not in repr([params, params.settings, path, vars(path)])
    assert path.url.in_full() == locate(params.report, params).url.in_full() == url
    assert b"hu,sh" not in pickle.dumps(params.without_credentials())


@pytest.mark.parametrize("value", ["hush", '{"secret": hush}', "a=1,a.b=hush", ["hush"], {1: "hush"}])
def test_bad_options_are_not_quoted(value):
    with pytest.raises(ParameterError, match=r"storage_options=<hidden>: .*expected a dict") as caught:
        Params.parse({"storage_options": value})
    assert "hush" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize(
    "words",
    [
        "info a memory://k:hush@b/c",
        "info a storage_options=key=hush storage_options=key=hush2",
        "info a storage_option=key=hush storage_option=key=hush2",
        "info a -storage_options=key=hush",
        "info a cache_dir=memory://k:hush@b/c",
        "info a max_bin=memory://k:hush@b/c",
        "info simplecache::memory://k:hush@b/c",
        "info nonsense://k:hush@b/c?sig=hush",
        "train memory://b/d?sig=hush -o memory://k:hush@b/c report=memory://k:hush@b/c",
        "storage_options=key=hush info",
    ],
)
def test_mistakes_on_the_command_line_show_no_credential(words, caplog):
    result = call(*words.split())
    assert "hush" not in error_of(result) + result.stderr + caplog.text
