"""Damaged, odd and oversized files."""

import gzip
import json
import tracemalloc
import zipfile
from contextlib import contextmanager

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robust_rlhf import RobustRLHFError, load_pairs
from robust_rlhf.data import files, json_files, sources
from robust_rlhf.data.pairs import read_pairs

HEADER = "prompt,chosen,rejected\n"
ROW = '{"prompt": "p", "chosen": "a", "rejected": "b"}'


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_text_is_decoded_wherever_its_first_accent_is(tmp_path, name, encoding):
    prompts = ["plain " * 50_000, "\x1b[1m„Gruß“ à 5 €", "café"]
    table = pd.DataFrame({"prompt": prompts, "chosen": "a", "rejected": "b"})
    text = (
        table.to_csv(index=False) if "csv" in name else table.to_json(orient="records", lines=True, force_ascii=False)
    )
    assert load_pairs(saved(tmp_path, name, text.encode(encoding)))["prompt"][:] == prompts


@pytest.mark.parametrize("rest", [b",a,b\ncaf\xc3\xa9,a,b\n", b""])
def test_a_cut_character_spoils_only_its_own_row(tmp_path, rest):
    path = saved(tmp_path, "a.csv", f"{HEADER}café,a,b\n".encode() + b"caf\xc3" + rest)
    with pytest.raises(RobustRLHFError, match="line 3"):
        load_pairs(path)
    assert set(load_pairs(path, skip_bad_rows=True)["prompt"]) == {"café"}


def test_a_policys_replacement_characters_are_utf8(tmp_path):
    assert load_pairs(saved(tmp_path, "a.csv", f"{HEADER}\ufffd a \ufffd,b,c\n"))["prompt"][:] == ["\ufffd a \ufffd"]


def test_the_first_accent_may_be_the_damaged_one(tmp_path):
    path = saved(tmp_path, "a.csv", HEADER.encode() + b"Gr\xc3,a,b\n" + "Grüße,a,b\n".encode() * 3)
    pairs, report = read_pairs(path, skip_bad_rows=True)
    assert (pairs["prompt"][:], ["line 2" in row for row in report.skipped]) == (["Grüße"] * 3, [True])


@pytest.mark.parametrize(("text", "encoding"), [("Привет", "cp1251"), ("你好", "gbk")])
def test_an_encoding_that_a_file_does_not_declare_is_never_guessed(tmp_path, text, encoding):
    with pytest.raises(RobustRLHFError, match=r"line 3: .*saved as UTF-8"):
        load_pairs(saved(tmp_path, "a.csv", f"{HEADER}tea,a,b\n{text},a,b\n".encode(encoding)))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (r'{"prompt": "Hi \ud83d", "chosen": "a", "rejected": "b"}', "character that is cut"),
        (r'{"prompt": "p", "chosen": "a", "rejected": "b", "more": {"\ud83d": 1}}', "character that is cut"),
        (json.dumps({"prompt": r'[{"role": "user", "content": "\ud83d"}]', "chosen": "a", "rejected": "b"}), "is cut"),
        (ROW[:-1] + ', "more": ' + "[" * 2000 + "]" * 2000 + "}", "nested more than"),
        (ROW[:-1] + ', "more": ' + '{"a":' * 100 + "1" + "}" * 101, "nested more than"),
        (ROW[:-1] + ', "more": ' + "9" * 5000 + "}", "invalid JSON"),
    ],
    ids=range(6),
)
def test_a_value_that_cannot_be_stored_is_named_by_its_row(tmp_path, row, cause):
    for path in (saved(tmp_path, "a.jsonl", f"{ROW}\n{row}\n"), saved(tmp_path, "a.json", f"[{ROW},\n{row}]")):
        with pytest.raises(RobustRLHFError, match=f"(line|item) 2: .*{cause}"):
            load_pairs(path)
    assert len(load_pairs(tmp_path / "a.jsonl", skip_bad_rows=True)) == 1


@pytest.mark.parametrize("parts", [["notes.txt"], ["[Content_Types].xml"]])
def test_a_zip_that_is_no_workbook_is_named(tmp_path, parts):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        for part in parts:
            archive.writestr(part, "Hello")
    with pytest.raises(RobustRLHFError, match=r"a\.xlsx cannot be read as \.xlsx"):
        load_pairs(tmp_path / "a.xlsx")


def test_stray_quotes_never_merge_the_rows_of_a_tsv(tmp_path):
    header = HEADER.replace(",", "\t")
    with pytest.raises(RobustRLHFError, match="lines 2 to 4 may be one row"):
        load_pairs(saved(tmp_path, "a.tsv", header + 'p\t"Hi\tr\np\tc\tr\np\t12"\tr\np\tc\tr\n'))
    quoted = saved(tmp_path, "b.tsv", header + 'p\t"def f():\n\treturn 1"\tr\n')
    assert load_pairs(quoted)["chosen"][:] == ["def f():\n\treturn 1"]


def test_lines_that_are_not_data_are_counted(tmp_path, caplog):
    header = "prompt,chosen,rejected,pair_weight\n"
    pairs, report = read_pairs(saved(tmp_path, "a.csv", f"Export\n{header}Total,a,b,2\n{header}Total,,,2\n"))
    assert pairs["chosen"][:] == ["a"]
    assert report.ignored == {"lines above the header": 1, "repeated headers": 1, "totals rows and other footers": 1}
    assert "Left out lines above the header (1)" in caplog.text


@pytest.mark.parametrize("text", [f"```json\n[{ROW},\n{ROW},\n]\n```\n", f"// export\n{ROW},\n{ROW}\n"])
def test_json_may_have_a_fence_a_comment_or_a_comma_between_rows(tmp_path, text):
    assert load_pairs(saved(tmp_path, "a.json", text))["chosen"][:] == ["a", "a"]


@pytest.mark.parametrize("text", [f"[{ROW},\n{ROW}", f"[{ROW}\n{ROW}]", f"[{ROW}]\n[{ROW}]", f'[{ROW},\n{{"a" 1}}]'])
def test_a_broken_json_document_is_named_by_its_line(tmp_path, text):
    with pytest.raises(RobustRLHFError, match="line 2: invalid JSON"):
        load_pairs(saved(tmp_path, "a.json", text))


VALUES = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4)


@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.integers(1, 9))
def test_a_document_reads_the_same_wherever_its_blocks_end(tmp_path_factory, records, block):
    path = saved(tmp_path_factory.getbasetemp(), "blocks.json", json.dumps({"n": 1.5e-7, "data": records}, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        assert [row.values for row in sources.read_rows(path, lambda name: False)] == records


@contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < limit


@pytest.mark.parametrize(
    ("name", "opening", "filler"),
    [
        ("a.jsonl.gz", '{"prompt": "', "x"),
        ("b.jsonl.gz", f'{ROW}\n{{"prompt": "', "x"),
        ("a.json.gz", f'[{ROW}, {{"prompt": "', "x"),
        ("a.csv.gz", HEADER, "x"),
        ("a.tsv.gz", HEADER.replace(",", "\t") + '"', "x" * 999 + "\n"),
    ],
    ids=range(5),
)
def test_an_oversized_row_is_refused_before_it_is_read_whole(tmp_path, name, opening, filler):
    piece = gzip.compress(filler.encode() * (files.MAX_ROW_CHARACTERS // len(filler)))
    path = saved(tmp_path, name, gzip.compress(opening.encode()) + piece * 40)
    with pytest.raises(RobustRLHFError, match="over the limit"), memory_under(30 * files.MAX_ROW_CHARACTERS):
        load_pairs(path)


def test_a_json_document_may_be_longer_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_WRITTEN_CHARACTERS", 100)
    monkeypatch.setattr(json_files, "_BLOCK", 16)
    assert len(load_pairs(saved(tmp_path, "a.json", f'{{"train": [{", ".join([ROW] * 50)}]}}'))) == 50


def test_a_formatted_empty_cell_costs_nothing(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["prompt", "chosen", "rejected", "note"], ["p", "a", "b"]):
        workbook.active.append(row)
    workbook.active["Z20000"].number_format = "0.00"
    workbook.save(tmp_path / "a.xlsx")
    with memory_under(20_000_000):
        assert load_pairs(tmp_path / "a.xlsx")["chosen"][:] == ["a"]


def test_packed_files_are_refused_by_their_stated_size(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 1000)
    table = pd.DataFrame({"prompt": ["x" * 30_000], "chosen": "a", "rejected": "b"})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    assert len(load_pairs(tmp_path / "a.xlsx")) == 1
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", "x" * 2_000_000)
    for name in ("a.xlsx", "a.parquet"):
        with pytest.raises(RobustRLHFError, match="over the limit"):
            load_pairs(tmp_path / name)
