import csv
import datetime
import io
import json
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perturbprop.errors import InputError
from perturbprop.inputs.files import binary_formats, limits, text_formats
from perturbprop.inputs.files.texts import load_pairs, load_texts
from perturbprop.results.files import save_table

TEXTS = ["The café’s “best”, at £3; really.", ' spaces and "quotes" ', "NA", "null", "007"]
FRAME = pd.DataFrame({"id": range(5), "Text": TEXTS, "other": [text + "!" for text in TEXTS]})
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "semicolons.CSV": lambda path: FRAME.to_csv(path, sep=";"),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "records.json": lambda path: FRAME.to_json(path, orient="records"),
    "columns.json": lambda path: FRAME.to_json(path),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "wrapped.json": lambda path: FRAME.to_json(path, orient="table"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.parquet": lambda path: FRAME.astype({"other": "category"}).to_parquet(path),
    "a.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def pipe(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_passages_and_pairs(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert load_texts(tmp_path / name) == TEXTS
    pairs = load_pairs(str(tmp_path / name), clean="text", perturbed="other")
    assert pairs == {"clean": TEXTS, "perturbed": FRAME["other"].tolist()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"])
def test_encodings_and_line_ends(save, encoding, end):
    assert load_texts(save("a.txt", end.join(TEXTS).encode(encoding))) == TEXTS


@pytest.mark.parametrize("text", ["é", "naïve", "5 €", *TEXTS[:1]])
def test_windows_1252_however_short(save, text):
    with pytest.warns(UserWarning, match="windows-1252"):
        assert load_texts(save("a.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "a\u2028b\fc\x85d\te\ntext\n", ["a\u2028b\fc\x85d\te", "text"]),
        ("a.csv", 'id,text\r\n1,"a\r\nb"\r\n,\r\n\r\n2,\r\n', ["a\nb", ""]),
        ("a.csv", 'text\nwell, yes; no\nso,\n"a, b"\n', ["well, yes; no", "so,", "a, b"]),
        ("a.csv", "id,tweet\n1,hello\n2,there\n", ["hello", "there"]),
        ("a.csv", "Review\nhello\n", ["hello"]),
        ("a.json", '["a", null, "b"]', ["a", "", "b"]),
        ("a.json", '{"text": "a", "tags": ["b"]}', ["a"]),
        ("a.jsonl", '{"text": "a"}\n\n{"Text": "b"}\n{"id": 1}\n', ["a", "b", ""]),
    ],
)
def test_awkward_files(save, name, content, expected):
    assert load_texts(save(name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", 'Export, May\n\nID;TEXT\n1;" a, b"\n', "1 row.* above the header"),
        ("a.csv", 'id, text\n1, " a, b"\n', "pads its header"),
        ("a.csv", "Export\nText\n a, b\n", "1 row.* above the header"),
        ("a.xlsx", workbook(data=[["Export"], [], ["id", "text"], [1, " a, b"]]), "above the header"),
        ("a.xlsx", workbook(notes=[["Read me"]], data=[["text"], [" a, b"]]), "skipped 'notes'"),
    ],
    ids=["title", "padding", "one column", "sheet title", "notes"],
)
def test_what_is_skipped_is_said(save, name, content, warning):
    with pytest.warns(UserWarning, match=warning):
        assert load_texts(save(name, content)) == [" a, b"]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_put_back(save):
    limit = csv.field_size_limit()
    assert load_texts(save("a.csv", "text\n" + "a" * 200_000)) == ["a" * 200_000]
    assert csv.field_size_limit() == limit


REFUSALS = [
    ("a.csv", "question;answer\nwhy;because\n", "columns 'question', 'answer'"),
    ("a.csv", "The first passage.\nThe second.\n", "add a header"),
    ("a.csv", "1,first\n2,second\n", "add a header"),
    ("a.csv", "id,text\n1,well, yes\n", "Line 2 .* 3 cell"),
    ("a.csv", "text,id\nbroken\nline,1\n", "Line 2 .* 1 cell"),
    ("a.csv", 'id,text\n1,fine\n2,"open\n3,swallowed\n', "line 3 .* unclosed"),
    ("a.csv", "text,text\na,b\n", "2 columns named"),
    ("a.csv", "text\n", "no passages"),
    ("a.txt", "", "is empty"),
    ("a.txt", "no mark".encode("utf-16-le"), "NUL"),
    ("a.json", '["a", 7]', "not text but 7"),
    ("a.json", '["\\ud800"]', "surrogate"),
    ("a.json", '[{"text": "a", "text": "b"}]', "repeats a key"),
    ("a.json", "[" * 100_000, "not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"text": }\n', "line 2"),
    ("a.parquet", "text", "damaged"),
    ("a.xlsx", "text", "damaged"),
    ("a.xlsx", workbook(one=[["text"], ["a"]], two=[["text"], ["b"]]), "sheets 'one', 'two'"),
    ("a.xlsx", workbook(one=[["text"], ["=A1"]]), "formula without a saved result in A2"),
    ("a.xlsx", workbook(one=[["text"], ["#NAME?"]]), "error #NAME"),
    ("a.xlsx", workbook(one=[["text"], [datetime.date(2020, 1, 2)]]), "not text"),
    ("a.docx", "text", "unknown type"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_what_could_be_misread_is_refused_in_one_line(save, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        load_texts(save(name, content))
    assert str(error.value).isprintable()


def test_a_missing_file_a_folder_and_a_missing_column(tmp_path, save):
    for path in (tmp_path / "absent.txt", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            load_texts(path)
    with pytest.raises(InputError, match="no column 'body': choose from 'id', 'text'"):
        load_texts(save("a.csv", "id,text\n1,a\n"), column="body")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1] a, b\n c\n", ["[1] a, b", " c"]),
        ('{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ('["a"]', ["a"]),
        ("id,text\n1,a\n", ["a"]),
    ],
)
def test_passages_on_standard_input(pipe, text, expected):
    pipe(text)
    assert load_texts("-") == expected


@pytest.mark.parametrize(
    "text",
    [
        "a, clean, b\t c\n",
        "a, clean, b\t c\t\n",
        "Perturbed\tClean\n c\ta, clean, b\n",
        'clean,perturbed\n"a, clean, b", c\n',
        '{"clean": "a, clean, b", "perturbed": " c"}\n',
    ],
)
def test_pairs_on_standard_input_and_in_txt(pipe, save, text):
    pipe(text)
    assert load_pairs("-") == load_pairs(save("a.txt", text)) == {"clean": ["a, clean, b"], "perturbed": [" c"]}


def test_a_pair_needs_exactly_one_tab(save):
    with pytest.raises(InputError, match=r"Line 3 .* 2 tabs"):
        load_pairs(save("a.txt", "a\tb\n\nc\td\te\n"))


def test_limits_on_text(save, pipe, monkeypatch):
    with pytest.raises(InputError, match="2,000,000 lines"):
        load_texts(save("a.txt", "a\n" * (limits.MAX_ROWS + 1)))
    monkeypatch.setattr(text_formats, "MAX_FILE_BYTES", 10)
    pipe("a" * 11)
    for source in ("-", save("b.txt", "a" * 11)):
        with pytest.raises(InputError, match="limit of 10 bytes"):
            load_texts(source)
    assert load_texts(save("c.txt", "a" * 10)) == ["a" * 10]


def test_limits_on_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(binary_formats, "MAX_UNPACKED_BYTES", 100_000)
    pq.write_table(pa.table({"text": ["a" * 1000] * 1000}), tmp_path / "a.parquet")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", "a" * 1_000_000)
    for path in tmp_path.iterdir():
        assert path.stat().st_size < 10_000
        with pytest.raises(InputError, match="unpacked bytes"):
            load_texts(path)


def test_a_data_row_is_never_taken_for_the_header(save):
    path = save("a.csv", "question,type\nWhy?,text\nHow?,image\n")
    with pytest.raises(InputError, match="columns 'question', 'type'"):
        load_texts(path)
    with pytest.raises(InputError, match="no column 'text'"):
        load_texts(path, column="text")
    assert load_texts(path, column="question") == ["Why?", "How?"]


PROMPT = {"clean": "a b", "corrupt": "a c", "answers": [" x"], "wrong_answers": [" y"]}


@pytest.mark.parametrize(
    ("name", "content", "answers"),
    [
        ("a.csv", "clean,corrupted,label\na b,a c,52\n", []),
        ("a.csv", ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,a b,a c,z,673,339\n", [673, 339]),
        ("a.csv", "clean,corrupted,clean_answer_idx,corrupted_answer_idx\na b,a c,673.0,339\n", [673, 339]),
        ("a.csv", "clean,corrupt,correct,incorrect\na b,a c,673,339\n", ["673", "339"]),
        ("a.jsonl", '{"clean": "a b", "corrupt": "a c", "correct_id": 673, "incorrect_id": 339}', [673, 339]),
        ("a.json", json.dumps({"seq_labels": ["A"], "word_idxs": {"end": 1}, "prompts": [PROMPT]}), [" x", " y"]),
    ],
)
def test_pair_files_as_other_libraries_publish_them(save, name, content, answers):
    expected = zip(("clean", "perturbed", "correct", "incorrect"), ["a b", "a c", *answers], strict=False)
    assert load_pairs(save(name, content)) == {role: [value] for role, value in expected}


def test_answer_columns_can_be_named_and_are_checked(save):
    path = save("a.csv", "p,q,country_idx,other,bad_id\na,b,5,7,x\n")
    found = load_pairs(path, clean="p", perturbed="q", correct="country_idx", incorrect="other")
    assert (found["correct"], found["incorrect"]) == ([5], ["7"])
    for column, message in (("bad_id", "'x', not a token id"), ("absent", "no column 'absent'")):
        with pytest.raises(InputError, match=message):
            load_pairs(path, clean="p", perturbed="q", correct=column)
    with pytest.warns(UserWarning, match="exactly one answer"):
        assert "correct" not in load_pairs([PROMPT | {"answers": ["1", "2"]}])


@given(st.lists(st.text("'=+-@ \t\r\n\0,;\"aé", max_size=6), min_size=1, max_size=4))
def test_exported_pairs_read_back_exactly_and_no_cell_can_run(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "export.csv"
    save_table(pd.DataFrame({"sample": 0, "clean_text": texts, "perturbed_text": texts, "aligned_clean": "[]"}), path)
    assert load_pairs(path) == {"clean": texts, "perturbed": texts}
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_apostrophes_in_other_files_are_text(save):
    assert load_pairs(save("a.csv", "clean,perturbed\n'-1' is odd,'=' is too\n"))["clean"] == ["'-1' is odd"]
