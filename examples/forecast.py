"""An LSTM forecasts the next 12 hours of temperature at several stations, from CSV files.

    python examples/forecast.py weather

It writes weather/forecasts.csv: a station, the first hour that is forecast, and 12 temperatures.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch

import dataworkers as dw

PAST, FUTURE = 48, 12


def write_readings(folder: Path, stations: int = 6, hours: int = 1000) -> None:
    """A file for each month, with the rows of all stations in no order."""
    rng, rows = np.random.default_rng(0), []
    for station in range(stations):
        for hour in range(hours):
            sun = np.sin(2 * np.pi * hour / 24)
            temperature = 10 + station + 6 * sun + rng.normal(0, 0.5)
            when = str(np.datetime64("2024-01-01T00:00:00") + np.timedelta64(hour, "h"))
            rows.append((f"station-{station}", when, round(temperature, 2), int(60 - 20 * sun)))
    folder.mkdir(parents=True, exist_ok=True)
    for month in {row[1][:7] for row in rows}:
        own = [rows[n] for n in rng.permutation(len(rows)) if rows[n][1].startswith(month)]
        with (folder / f"{month}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("station", "when", "temperature", "humidity"), *own])


class Forecaster(torch.nn.Module):
    """It keeps the statistics, so that it takes and gives degrees."""

    def __init__(self, mean: Any, deviation: Any) -> None:
        super().__init__()
        self.register_buffer("mean", torch.from_numpy(mean))
        self.register_buffer("deviation", torch.from_numpy(deviation))
        self.lstm = torch.nn.LSTM(2, 32, batch_first=True)
        self.read = torch.nn.Linear(32, FUTURE)

    def forward(self, past: Any) -> torch.Tensor:
        states, _ = self.lstm((torch.from_numpy(past) - self.mean) / self.deviation)
        return self.read(states[:, -1]) * self.deviation[0] + self.mean[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_readings(folder / "readings")
    torch.manual_seed(0)

    windows = dw.SlidingWindows(
        f"{folder}/readings/*.csv",
        PAST,
        horizon=FUTURE,
        by="station",
        time="when",
        columns=["temperature", "humidity"],
        dtype="float32",
    )
    train, test = dw.split(windows, [0.8, 0.2], shuffle=False)
    steps = train.values()
    model = Forecaster(steps.mean(0), steps.std(0))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    loader = dw.Loader(train, 64, shuffle=True)
    for _ in range(2):
        for past, future in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(past), torch.from_numpy(future[..., 0])).backward()
            optimizer.step()

    errors, naive_errors = [], []
    with (folder / "forecasts.csv").open("w", newline="") as file, torch.no_grad():
        for (past, future), info in dw.Loader(test, 256).with_info():
            forecasts = model(past).numpy()
            errors.append(abs(forecasts - future[..., 0]))
            naive_errors.append(abs(past[:, -1:, 0] - future[..., 0]))
            for (_, station, offset), forecast in zip(info.origins, forecasts, strict=True):
                csv.writer(file).writerow([station, offset + PAST, *forecast.round(1)])
    print(f"baseline, the last reading: error {np.concatenate(naive_errors).mean():.2f}")
    print(f"LSTM: error {np.concatenate(errors).mean():.2f}")


if __name__ == "__main__":
    main()
