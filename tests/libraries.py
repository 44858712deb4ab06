"""Small objects of real libraries, made without a download."""

import io
import tarfile

from support import optional


def fast_tokenizer():
    tokenizers, transformers = optional("tokenizers"), optional("transformers")
    words = {word: number for number, word in enumerate(["[PAD]", *"abcdefgh"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[PAD]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")


def tar_shards(folder, shards, rows):
    """Their paths. Each sample is a number, under the extension "cls"."""
    paths = [str(folder / f"{shard}.tar") for shard in range(shards)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as file:
            for number in range(shard * rows, (shard + 1) * rows):
                data = str(number).encode()
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(data)
                file.addfile(member, io.BytesIO(data))
    return paths
