import pytest

from trialfleet_core.errors import BadInput
from trialfleet_core.space.options import Column, Range
from trialfleet_core.study.spec import Metric, Options
from trialfleet_core.tables.options import add_descriptors

LIGAND = Column("ligand", "category", ("PPh3", "XPhos"))
OWN = "ligand,temp,cone,charge,y\nXPhos,90,210,-1,5\nPPh3,90,145,0.5,6\nXPhos,120,210,-1,7\n"


def test_metrics_and_ignored_columns_are_never_parameters(desk):
    catalogue = desk.read("Entry, Base  Name ,Y\n1,a,5\n2,b,6\n3,a,7\n", ignore=["ENTRY"])
    assert catalogue.columns == (Column("Base Name", "category", ("a", "b")),)
    assert len(catalogue) == 2
    assert desk.warnings == []


def test_text_columns_keep_their_cells_and_a_metric_need_not_be_a_column(desk):
    catalogue = desk.read('prompt,t\n"Think,\r\nthen answer",0\n3.10,1\n', text=["Prompt"])
    assert catalogue.columns == (
        Column("prompt", "text", ("3.10", "Think,\nthen answer")),
        Column("t", "number", (0, 1)),
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ignore": ["tmep"]}, r'no column "tmep" for \[options\] ignore; did you mean "temp"'),
        ({"text": ["ligands"]}, r'no column "ligands" for \[options\] text; did you mean "ligand"'),
        ({"text": ["y"]}, "is a metric"),
        ({"ignore": ["ligand", "temp", "cone", "charge"]}, "no parameter to vary"),
        ({"descriptors": {"ligand": ["cone", "Y"]}}, 'names the metric "y"'),
        ({"descriptors": {"ligand": ["cones"]}}, 'did you mean "cone"'),
        ({"descriptors": {"ligands": ["cone"]}}, 'no parameter "ligands"; did you mean "ligand"'),
        ({"descriptors": {"ligand": ["temp"]}}, 'rows 2 and 4 have the same "ligand" but differ in "temp"'),
        ({"descriptors": {"ligand": 3}}, "should be a file, or a list"),
        ({"descriptors": {"ligand": {"fil": "a"}}}, 'descriptors.ligand has no key "fil"'),
    ],
)
def test_wrong_column_names_are_refused(desk, keys, message):
    with pytest.raises(BadInput, match=message):
        desk.read(OWN, **keys)


def test_ids_and_other_measurements_get_a_warning_and_parameters_none(desk):
    rows = "".join(f"{n + 1},s{n},{n % 4},{n // 4},{n**0.5 // 0.2 + 0.5},{n}\n" for n in range(20))
    desk.read(f"n,sample,a,b,purity,y\n{rows}")
    assert desk.warned('"n"', "an id", "ignore") and desk.warned('"sample"', "an id")
    assert desk.warned('"purity"', "a measurement") and len(desk.warnings) == 3


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1", "n/a", "", "2"], ['row 3: "x" is "n/a"', "missing value (2 of 4"]),
        (["True", "FALSE", ""], ['row 4: "x" is empty', "missing value"]),
        (["90", "1O5", "120", "150"], ['row 3: "x" is "1O5"', "read as a category"]),
        (["XPhos", "XPHOS"], ['row 2: "x" is "XPhos"', '"XPHOS" in row 3']),
        (["é", "e\u0301"], ["differs from"]),
        (["3.9", "3.10", "3.11"], ['"3.10"', "[options] text"]),
        (["64,32", "32,16"], ['"64,32"', "[options] text"]),
    ],
)
def test_doubtful_cells_get_a_warning_with_their_row(desk, cells, words):
    desk.levels(*cells)
    assert desk.warned(*words)


def test_columns_of_the_options_file_can_be_descriptors(desk):
    keys = {"descriptors": {"Ligand": ["cone", "charge"]}}
    ligand, temp = columns = desk.read(OWN, **keys).columns
    assert (ligand.descriptors, temp.descriptors) == (((0.5, 145), (-1, 210)), None)
    assert add_descriptors(columns, Options(file="t.csv", **keys), desk.folder, []) == columns


def described(desk, content, column=LIGAND, **keys):
    source = (
        {"file": desk.write(content, "ligands.csv"), **keys} if keys else desk.write(content, "ligands.csv")
    )
    options = Options(grid={}, descriptors={"ligand": source})
    return add_descriptors([column], options, desk.folder, desk.warnings, [Metric(name="y", goal="max")])[0]


def test_descriptors_follow_the_levels_and_never_include_a_metric(desk):
    column = described(
        desk, "name,smiles,cone,Y,charge\nXPhos,CP,210,99,-1\nSPhos,PP,1,1,1\nPPh3,PC,145,3,0.5\n"
    )
    assert (column.levels, column.descriptors) == (LIGAND.levels, ((0.5, 145), (-1, 210)))
    assert desk.warned('"smiles" has no numbers')


def test_a_descriptor_file_takes_the_reading_keys(desk):
    column = described(desk, "cone;ligand\n1,450;PPh3\n2,100;XPhos\n", decimal=",")
    assert column.descriptors == ((1.45,), (2.1,))


def test_the_median_stands_in_for_a_missing_descriptor_with_a_warning(desk):
    column = described(desk, "ligand,cone\na,1\nb,3\nc,n/a\n", Column("ligand", "category", (None, *"abc")))
    assert column.descriptors == ((2,), (1,), (3,), (2,))
    assert desk.warned("lacks 2 descriptor values")


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        ("ligand,cone\nPPh3,1\n", LIGAND, 'no row for 1 of the values of "ligand", such as "XPhos"'),
        ("ligand,y\nPPh3,1\nXPhos,2\n", LIGAND, "no column of numbers"),
        ("ligand,cone\nPPh3,1\nXPhos,2 deg\n", LIGAND, 'row 3: "cone" is "2 deg"'),
        ("ligand,cone\n1,1\n", Column("ligand", "number", (), Range(0, 1)), "is a range"),
    ],
)
def test_unusable_descriptors_are_refused(desk, content, column, message):
    with pytest.raises(BadInput, match=message):
        described(desk, content, column)


def test_the_options_file_cannot_be_its_own_descriptor_file(desk):
    options = Options(file=desk.write("ligand,y\nPPh3,1\nXPhos,2\n"), descriptors={"ligand": "./t.csv"})
    with pytest.raises(BadInput, match="is the options file itself"):
        add_descriptors([LIGAND], options, desk.folder, [])
