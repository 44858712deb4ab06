"""A corpus of about 2 KB documents, cut from Python's own source, in several file formats."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import sysconfig
import tarfile
from pathlib import Path

SHARDS, DOCUMENTS = 16, 16_000


def documents() -> list[str]:
    library = Path(sysconfig.get_paths()["stdlib"])
    files = sorted([*library.glob("*.py"), *library.glob("[a-r]*/*.py")])
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    sizes, start, found = itertools.cycle([300, 900, 5000, 1500, 2300]), 0, []
    for size in itertools.islice(sizes, DOCUMENTS):
        found.append(text[start : start + size])
        start = (start + size) % (len(text) - 5000)
    return found


def write(folder: Path) -> None:
    """`plain/`, `gzip/` and `tar/` hold the same documents. `tokenizer.json` is trained on them."""
    import pyarrow
    import pyarrow.parquet
    from tokenizers import ByteLevelBPETokenizer

    texts = documents()
    for name in ("plain", "gzip", "parquet", "tar"):
        (folder / name).mkdir()
    for shard in range(SHARDS):
        own = [{"id": n, "text": texts[n]} for n in range(shard, DOCUMENTS, SHARDS)]
        lines = "".join(json.dumps(record) + "\n" for record in own).encode()
        (folder / f"plain/{shard:02}.jsonl").write_bytes(lines)
        (folder / f"gzip/{shard:02}.jsonl.gz").write_bytes(gzip.compress(lines, 6))
        table = pyarrow.Table.from_pylist(own)
        pyarrow.parquet.write_table(table, folder / f"parquet/{shard:02}.parquet")
        with tarfile.open(folder / f"tar/{shard:02}.tar", "w") as archive:
            for record in own:
                member = tarfile.TarInfo(f"{record['id']}.txt")
                member.size = len(data := record["text"].encode())
                archive.addfile(member, io.BytesIO(data))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::4], 16_000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
