"""The drop-in against torch's loader, and across a resume, on the libraries that people bring."""

import itertools

import numpy as np
import pytest
from support import optional

optional("torch")

from torch_layer.subjects import assert_as_torch_and_resumable  # noqa: E402

TEXTS = [" ".join("abcdef"[(n * k) % 6] for k in range(2 + n % 7)) for n in range(40)]


def test_a_fast_tokenizer_with_a_masking_collator():
    tokenizers, transformers = optional("tokenizers"), optional("transformers")
    words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", *"abcdef"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
    )

    class Texts:
        def __len__(self):
            return len(TEXTS)

        def __getitem__(self, index):
            return tokenizer(TEXTS[index], truncation=True, max_length=3 + index % 4)

    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    assert_as_torch_and_resumable(Texts, 4, shuffle=True, collate_fn=collator)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_sharded_hugging_face_stream(shuffled, persistent):
    def make():
        table = optional("datasets").Dataset.from_dict({"n": list(range(60))})
        stream = table.to_iterable_dataset(5)
        # A map before the shuffle would draw on several threads, unrepeatably under torch too.
        stream = stream.shuffle(seed=1, buffer_size=8) if shuffled else stream
        return stream.map(lambda row: {"noise": np.random.rand()})

    assert_as_torch_and_resumable(make, 4, persistent_workers=persistent)


def test_a_hugging_face_stream_whose_batched_map_draws():
    def make():
        stream = optional("datasets").Dataset.from_dict({"n": range(60)}).to_iterable_dataset(2)
        return stream.map(lambda rows: {"n": np.random.permutation(rows["n"])}, batched=True)

    assert_as_torch_and_resumable(make, 4)


def test_webdataset(tmp_path):
    wds = optional("webdataset")
    numbers = itertools.count()
    for shard in range(5):
        with wds.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for n in itertools.islice(numbers, 8):
                writer.write({"__key__": str(n), "npy": np.full(3, n), "cls": n})

    def make():
        shards = wds.WebDataset(str(tmp_path / "{0..4}.tar"), shardshuffle=False)
        return shards.shuffle(6, seed=1).decode().to_tuple("npy", "cls").batched(3)

    assert_as_torch_and_resumable(make, None)


def test_h5py_opened_lazily_and_closed_by_del(tmp_path):
    h5py = optional("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = np.random.rand(30, 100)

    class Rows:
        file = None

        def __len__(self):
            return 30

        def __getitem__(self, index):
            self.file = self.file or h5py.File(tmp_path / "rows.h5")
            return self.file["x"][index] + np.random.rand()

        def __del__(self):
            if self.file:
                self.file.close()

    assert_as_torch_and_resumable(Rows, 4, shuffle=True)
