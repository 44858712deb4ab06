"""A Hugging Face dataset. It has `__getitems__`, so each batch is one read of its Arrow table."""

import datasets

import dataworkers as dw

rows = {"id": range(1000), "tokens": [list(range(1 + n % 7)) for n in range(1000)]}
dataset = datasets.Dataset.from_dict(rows)

batches = list(dw.Loader(dataset, 100, shuffle=True, collate=dw.Pad("tokens")))
ids = {number for batch in batches for number in batch["id"].tolist()}
print(f"{batches[0]['tokens'].values.shape}: {len(ids)} different rows")
