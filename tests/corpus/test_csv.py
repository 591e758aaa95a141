import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_llm_batch.domain.errors import CorpusError
from tests.support.corpora import read_all, saved
from tests.support.machine import shared_data

ROWS = [["1", "Hello, café; €5"], ["2", 'She said "no"'], ["3", "plain"]]


def written(rows=ROWS, header=("id", "text"), **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows([header, *rows])
    return buffer.getvalue()


CLEAN = written()
SAVED_AS = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": written(lineterminator="\r\n"),
    "cr.csv": written(lineterminator="\r"),
    "doubled-cr.csv": written(lineterminator="\r\r\n"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "windows.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": written(delimiter=";"),
    "pipes.csv": written(delimiter="|"),
    "tabs.csv": written(delimiter="\t"),
    "excel-unicode.txt": written(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "bare-quotes.tsv": "id\ttext\n" + "".join("\t".join(row) + "\n" for row in ROWS),
    "sep-line.csv": "sep=:\n" + written(delimiter=":"),
    "powershell.csv": "#TYPE System.Management.Automation.PSCustomObject\n" + written(quoting=csv.QUOTE_ALL),
    "title.csv": 'Tickets, March\n"Exported" today,\n\n' + CLEAN,
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "names.csv": written(header=(" ID ", "Text")),
    "UPPER.CSV": CLEAN,
    "empty-columns.csv": CLEAN.replace("\n", ",,\n"),
    "typed.csv": 'id, text\n1, "Hello, café; €5"\n2, She said "no"\n3, plain',
    "typed-unless-quoted.csv": 'id, text\n1,"Hello, café; €5"\n2,"She said ""no"""\n3, plain',
    "joined.csv": written(ROWS[:1]).encode("utf-8-sig") + written(ROWS[1:]).encode("utf-8-sig"),
    "dos-end.csv": CLEAN + "\x1a",
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "no-ending": CLEAN,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name):
    got = read_all(saved(tmp_path / name, SAVED_AS[name]), key="id")
    assert [list(row) for row in zip(got.column("id"), got.texts, strict=True)] == ROWS
    assert (got.rejects, got.repaired) == ([], 0)


@given(st.lists(st.text('ab ,;\t"\r\n\x00\u2028é|', max_size=8), max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, cells, delimiter):
    content = written([[str(n), cell] for n, cell in enumerate(cells)], delimiter=delimiter, lineterminator="\r\n")
    path = saved(tmp_path_factory.getbasetemp() / "any.csv", content)
    could_be_rows = delimiter == "\t" and any("\t" in cell and {"\r", "\n"} & set(cell) for cell in cells)
    got = read_all(path, key="id", keep="text", quoted=could_be_rows or None)
    assert (got.column("text"), got.rejects) == (cells, [])


def test_cells_arrive_exactly_as_written(tmp_path):
    cells = ["007", "NA", "null", "1.50", " x ", "a\r\nb\nc", "=1+1", "x" * 200_000]
    path = saved(tmp_path / "a.csv", written([[str(n), cell] for n, cell in enumerate(cells)]))
    assert read_all(path).texts == cells


def test_a_name_with_spaces_is_reached_with_underscores(tmp_path):
    path = saved(tmp_path / "a.csv", "Ticket ID,Customer Message\n7,hi\n")
    got = read_all(path, "{{ customer_message }}", key="ticket_id")
    assert (got.kept.to_pylist(), got.texts) == ([{"ticket_id": "7"}], ["hi"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [('2,"never closed', "quote is not closed"), ("2,a,b", "must be in quotes"), ("2", "this row has 1")],
)
def test_a_bad_line_costs_that_row_alone(tmp_path, line, cause):
    got = read_all(saved(tmp_path / "a.csv", f'id,text\n1,"a\nb"\n{line}\n3,c\n4,"d"\n'))
    assert got.texts == ["a\nb", "c", "d"]
    assert [key.rpartition(":")[2] for key in got.column("llm_row")] == ["1", "3", "4"]
    [reject] = got.rejects
    assert (reject.line, reject.excerpt) == (4, line)
    assert cause in reject.error


def test_bare_quotes_in_tsv_are_text(tmp_path):
    cells = ['"Open', '5" disk', '"Whole"', 'Close"']
    content = "id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells))
    assert read_all(saved(tmp_path / "a.tsv", content)).texts == cells


def test_a_short_row_does_not_make_bare_quotes_join_rows(tmp_path):
    got = read_all(saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Open\n2\tClose"\n3\n4\t5" disk\n'))
    assert (got.texts, [reject.line for reject in got.rejects]) == (['"Open', 'Close"', '5" disk'], [4])


@pytest.mark.parametrize("before", [0, 3000])
def test_a_tsv_file_with_two_readings_is_refused_until_one_is_chosen(tmp_path, before):
    path = saved(tmp_path / "a.tsv", "id\ttext\n" + "0\tx\n" * before + '1\t"Open\n2\tClose"\n')
    with pytest.raises(CorpusError, match=r"Corpus\(quoted=True\)"):
        read_all(path)
    assert read_all(path, quoted=True).texts[before:] == ["Open\n2\tClose"]
    assert read_all(path, quoted=False).texts[before:] == ['"Open', 'Close"']


@pytest.mark.parametrize(("rows_before", "end"), [(0, "\r"), (1997, "\n"), (1998, "\n"), (3000, "\n")])
def test_a_spreadsheets_tsv_keeps_its_quoted_lines_wherever_the_first_one_falls(tmp_path, rows_before, end):
    cells = ['a "b"', *["x"] * rows_before, "two\nlines", "z"]
    content = written([[str(n), cell] for n, cell in enumerate(cells)], delimiter="\t", lineterminator="\r\n")
    assert read_all(saved(tmp_path / "a.tsv", content.replace("\r\n", end))).texts == cells


def test_the_quoted_option_settles_a_cell_that_is_wholly_in_quotes(tmp_path):
    path = saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Whole"\n')
    assert (read_all(path).texts, read_all(path, quoted=False).texts) == (["Whole"], ['"Whole"'])


def test_one_column_needs_no_quotes(tmp_path):
    assert read_all(saved(tmp_path / "a.csv", 'text\nHello, you\n"a, b"\n')).texts == ["Hello, you", "a, b"]


def test_an_empty_key_is_null_and_can_be_located(tmp_path):
    got = read_all(saved(tmp_path / "a.csv", 'id,text\n1,"a\nb"\n,c\n'), key="id")
    assert got.column("id") == ["1", None]
    assert got.chunks[0].locate(1).endswith("a.csv, line 4")


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет, мир"), ("shift_jis", "こんにちは世界")])
def test_another_legacy_encoding_is_refused_until_it_is_named(tmp_path, encoding, text):
    path = saved(tmp_path / "a.csv", written([["1", text]]).encode(encoding))
    with pytest.raises(CorpusError, match=r"Corpus\(encoding="):
        read_all(path)
    assert read_all(path, encoding=encoding).texts == [text]


def test_windows_1252_is_noticed_however_late_it_shows(tmp_path):
    content = written([["1", "x" * 1_100_000], ["2", "naïve"]]).encode("cp1252")
    assert read_all(saved(tmp_path / "a.csv", content)).texts[1] == "naïve"


def test_a_damaged_byte_in_utf8_is_replaced_and_counted(tmp_path):
    got = read_all(saved(tmp_path / "a.csv", "id,text\n1,café\n".encode() + b"2,caf\xc3\n"))
    assert (got.texts, got.repaired) == (["café", "caf\ufffd"], 1)


def test_rows_above_a_header_are_not_taken_for_a_title(tmp_path):
    path = saved(tmp_path / "a.csv", "1,a\n2,b\n3,c\n4,d\n5,text\n6,f\n")
    with pytest.raises(CorpusError, match="header_line=5"):
        read_all(path)
    assert read_all(path, header_line=5).texts == ["f"]


def test_a_file_with_no_header_is_refused_beside_files_that_have_one(tmp_path):
    saved(tmp_path / "a.csv", CLEAN)
    saved(tmp_path / "b.csv", "4,d\n5,e\n")
    with pytest.raises(CorpusError, match=r"b\.csv has no column 'text'.*add a header"):
        read_all(tmp_path)


def test_an_unusual_delimiter_is_named_by_its_option(tmp_path):
    path = saved(tmp_path / "a.csv", "id^text\n1^a\n")
    with pytest.raises(CorpusError, match=r"Corpus\(delimiter="):
        read_all(path)
    assert read_all(path, delimiter="^").texts == ["a"]


def test_a_repeated_column_is_refused_only_if_it_is_used(tmp_path):
    path = saved(tmp_path / "a.csv", "id,text,text\n1,a,b\n")
    assert read_all(path, "{{ id }}").texts == ["1"]
    with pytest.raises(CorpusError, match="more than one column"):
        read_all(path)


def test_banking77_is_read_as_the_csv_module_reads_it():
    path = shared_data("banking77/test.csv")
    with path.open(newline="", encoding="utf-8") as file:
        assert read_all(path).texts == [row["text"] for row in csv.DictReader(file)]


def test_a_row_of_totals_is_a_listed_reject_and_a_document_that_says_total_is_not(tmp_path):
    content = "kind,text,amount\nTotal,A real document,1\nx,Total,2\nGrand Total,,3.00\n"
    read = read_all(saved(tmp_path / "sheet.csv", content))
    assert read.texts == ["A real document", "Total"]
    assert [(reject.line, "row of totals" in reject.error) for reject in read.rejects] == [(4, True)]
