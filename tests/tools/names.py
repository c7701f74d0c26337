"""Checks output for test-names.sh. Arguments: a case, the output's file, and the maps' names."""

import json
import os
import re
import sys
import unicodedata
from pathlib import Path


def width(text):
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def unescape(text, pattern):
    """Undoes \\n and the like, and whatever `pattern` matches ahead of two hex digits."""

    def one(match):
        if match["hex"]:
            return bytes.fromhex(match["hex"].decode())
        return {b"n": b"\n", b"t": b"\t"}.get(match["letter"], match["letter"])

    return re.sub(pattern + rb"(?P<hex>[0-9a-f]{2})|\\(?P<letter>.)", one, text.encode())


def from_terminal(text):
    return unescape(text, rb"\\x")


def from_label(text):
    return unescape(text, "\ufffd".encode())


def from_json(text):
    return from_label(text.replace("\\", "\\\\"))


def check_text(text, _names):
    bad = [c for c in text if c != "\n" and unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp")]
    assert not bad, bad


def check_table(text, names):
    heading, *rows = text.splitlines()
    assert sorted(from_terminal(row.split("  ")[0]) for row in rows) == names
    assert {width(row[: row.index("CPU:0")]) for row in rows} == {heading.index("DEVICE")}


def check_lines(text, names):
    quoted = (re.search(r'"(.*)"', line)[1] for line in text.splitlines())
    assert sorted(map(from_terminal, quoted)) == names


def check_json(text, names):
    stats = json.loads(text)
    found = [entry["name"] for entry in stats["maps"]]
    assert [from_json(name) for name in found] == names
    exact = {"two\nlines", "two\\nlines", 'say "hi"', "批处理", "\x1b[2J\x1b]0;title\a"}
    assert exact < set(found)
    assert sorted(holder["map"] for holder in stats["pools"][0]["holders"]) == sorted(found)


def check_labels(text, names):
    value = r'"((?:[^"\\]|\\.)*)"'
    found = re.findall(rf"^stage_map_keys{{server={value},map={value}}} 1$", text, re.MULTILINE)
    assert [from_label(name) for _, name in found] == names
    series = [line.rsplit(" ", 1)[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))


def main(case, path, *names):
    text = Path(path).read_bytes().decode()
    check_text(text, names)
    globals()[f"check_{case}"](text, sorted(map(os.fsencode, names)))


if __name__ == "__main__":
    main(*sys.argv[1:])
