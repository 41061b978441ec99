import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.errors import BadInput
from trialfleet_core.study.file import load_study

STUDY = """name = "trial"
[options]
file = "t.csv"
[metrics]
y = "max"
[evaluator]
kind = "table"
"""


def load(desk, content):
    return load_study(desk.folder / desk.write(content, "study.toml"))


def refusal(desk, content):
    with pytest.raises(BadInput) as caught:
        load(desk, content)
    prefix, _, message = str(caught.value).partition("study.toml: ")
    assert prefix == f"{desk.folder}/"
    return message


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(desk):
    assert load(desk, "\ufeff" + STUDY.replace("\n", "\r\n")) == load(desk, STUDY)


def test_brackets_and_dots_in_strings_and_comments_are_not_nesting(desk):
    signs = "[{." * 50
    quoted = f'"\\"{signs}", \'{signs}\', """"\n{signs}"""", \'\'\'\n{signs}\'\'\''
    study = load(desk, f"{STUDY}a = [{quoted}, {'0.5, ' * 50}] # {signs}")
    assert len(study.evaluator["a"]) == 54


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(BadInput, match=r"none\.toml: no such file"):
        load_study(tmp_path / "none.toml")
    with pytest.raises(BadInput, match=r"is a folder; .*study\.toml"):
        load_study(tmp_path)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 8), ("utf-16", 1)])
def test_other_encodings_are_refused(desk, encoding, line):
    assert refusal(desk, f"{STUDY}# é".encode(encoding)).startswith(f"line {line}: is not UTF-8")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("file = “t.csv”", "straight quotation marks"),
        ('file = "C:\\Users\\me\\t.csv"', "with / between folders"),
        ("file\xa0= 1", "invisible character"),
        ("file = t.csv", "put text in quotation marks"),
        ('file: "t.csv"', "key = value"),
        ("a = True", "lower case"),
        ("a = 0,5", "decimal point"),
        ("a = .5", "0.5"),
        ("a =", "give the key a value"),
        ("a = { b = 1,\n c = 2 }", "on one line"),
        ("wall time = 1", "key that has spaces"),
        ("// why", 'starts with "#"'),
        ('kind = "command"', "only once"),
        ("[options]", "only once"),
        ("a = [1, 2", "Unclosed array"),
    ],
)
def test_broken_toml_gets_its_line_and_a_hint(desk, line, hint):
    message = refusal(desk, f"{STUDY}{line}\n")
    assert message.startswith("line 8: is not valid TOML") and hint in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a = [{ b = 2024-02-01 }]", "[evaluator] a.b has the date or time 2024-02-01; write it as text"),
        ("a = 09:30:00", "[evaluator] a has the date or time"),
        ("a = [1, nan]", "[evaluator] a has nan; write a finite number"),
        ("a = -inf", "[evaluator] a has -inf"),
        ("a = " + "9" * 400, "[evaluator] a has a number with hundreds of digits"),
        ("a = " + "9" * 5000, "has a number with thousands of digits"),
        ("a." * 20 + "b = " + "[" * 20 + "]" * 20, "lists and tables may be nested at most 32 deep"),
    ],
    ids=lambda text: text[:24],
)
def test_values_that_cannot_be_recorded_are_refused(desk, line, message):
    assert refusal(desk, STUDY + line).startswith(message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("", "[design]\nround = 3", '[design] has no key "round"; did you mean "rounds"?'),
        ("", "[desing]", 'the study has no key "desing"; did you mean "design"?'),
        ("", "[design]\nbatch = 0", "[design] batch is 0, but should be greater than or equal to 1"),
        ("", "[design]\nbatch = true", "[design] batch must be a number, not true"),
        ("", "[design]\nbatch = 2.5", "[design] batch is 2.5, but should be a whole number"),
        ("", '[design]\nbatch = "x"', "[design] batch is 'x', but should be a whole number"),
        ("", '[design]\narms = ["memry"]', 'has no arm "memry" for [design] arms; did you mean "memory"?'),
        ("", "[design]\narms = []", "at least one arm"),
        ("", "[design]\nrounds = 99999\nbatch = 99999", "the limit for one run is 10,000,000"),
        ("", "[[design]]", "[design] is [{}], but should be a table"),
        ("", "[arms.placebo]", "cannot define [arms.placebo]"),
        ("", "[memory]", '[memory] needs "file" or "runs"'),
        ("", "[budget]\nusd = -1", "[budget] usd is -1, but should be greater than or equal to 0"),
        ('name = "trial"', "", 'the study needs the key "name"'),
        ('"trial"', '"my trial"', "must be 1 to 64 letters"),
        ('y = "max"', "", "[metrics] is {}, but should have at least 1 item"),
        ('"max"', '"maximise"', "[metrics] y.goal is 'maximise', but should be 'min' or 'max'"),
        ('"max"', '{ goal = "max", at_least = 2, at_most = 1 }', "[metrics] y has at_least above at_most"),
        ('file = "t.csv"', "", '[options] needs either "file" or "grid"'),
        ('"t.csv"', '"t.csv"\nignore = 3', "[options] ignore is 3, but should be a list"),
        ('"t.csv"', '"t.csv"\nsheet = 2', "[options] sheet is 2, but should be text in quotation marks"),
        ('"t.csv"', '"t.csv"\nseparator = "tab"', "[options] separator is 'tab', but should have at most 1"),
    ],
)
def test_a_wrong_key_or_value_is_explained_in_the_files_own_terms(desk, old, new, message):
    assert message in refusal(desk, STUDY.replace(old, new) if old else STUDY + new)


@given(st.integers(0, len(STUDY)), st.text("[]{}\"'\\=.,#\n\r\0a1 ", min_size=1, max_size=6))
def test_any_slip_is_read_or_refused_on_one_line(new_desk, position, slip):
    try:
        assert load(new_desk(), STUDY[:position] + slip + STUDY[position:]).metrics
    except BadInput as error:
        assert "study.toml: " in str(error) and "\n" not in str(error)
