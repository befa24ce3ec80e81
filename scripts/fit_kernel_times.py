"""Fit the emulator's kernel times, and report the error of the constants that are in its source.

FOLDER holds aiconfigurator's measurements, as {h100_sxm,l40s}-{gemm,attention}.parquet. The fit
calls the emulator's own C++, so it needs a compiler, as well as pandas, pyarrow and scipy.
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

TESTS = Path(__file__).resolve().parents[1] / "tests"
CARDS = ["h100_sxm", "l40s"]  # In the order of `Card`.
# Wider layers are never fitted, to show how the model extends to a large vocabulary.
WIDEST_FITTED = 16384
LONG_KERNEL = 100e-6

# With null `constants`, each function times its rows through the public interface.
BINDINGS = """
#include "simulator/core/kernel_time.cpp"
using namespace ebbtide::sim;

extern "C" void gemm(Card card, const ProductFit* constants, const double* row, int rows,
                     double* seconds) {
  for (int i = 0; i < rows; ++i, row += 3) {
    seconds[i] = constants ? fitted_product_seconds(*constants, 1, row[0], row[1], row[2], 2, 1)
                           : product_seconds(card, 1, row[0], row[1], row[2], 2, true);
  }
}

extern "C" void attention(Card card, const AttentionFit* constants, const double* row, int rows,
                          double* seconds) {
  for (int i = 0; i < rows; ++i, row += 5) {
    const AttentionShape shape{row[0], row[1], row[2], row[3], row[3], row[4], 2, true, false};
    seconds[i] = constants ? fitted_attention_seconds(*constants, shape)
                           : attention_seconds(card, shape);
  }
}
"""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    selection: str  # The 16-bit rows.
    arguments: list[str]
    layer: list[str]  # Rows that agree in these columns are held out together.
    first_guess: list[float]


KERNELS = [
    Kernel(
        name="gemm",
        selection="gemm_dtype == 'bfloat16'",
        arguments=["m", "n", "k"],
        layer=["n", "k"],
        first_guess=[2e-6, 5e14, 50, 3e-8, 2, 1e12, 2e7],
    ),
    Kernel(
        name="attention",
        # torch's fused kernels stop at a head size of 256.
        selection="kv_cache_dtype == 'bfloat16' and window_size == 0 and head_dim <= 256",
        arguments=["batch_size", "num_heads", "num_key_value_heads", "isl", "head_dim"],
        layer=["num_heads", "num_key_value_heads", "head_dim"],
        first_guess=[1e-5, 4e14, 30, 100, 1e-10, 2, 1e12, 2e7],
    ),
]


def compile_model(folder: Path) -> ctypes.CDLL:
    library = folder / "kernel_time.so"
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{TESTS}", "-x", "c++"]
    command = [os.environ.get("CXX", "c++"), *flags, "-", "-o", str(library)]
    subprocess.run(command, input=BINDINGS, text=True, check=True)
    return ctypes.CDLL(str(library))


def predict(
    model: ctypes.CDLL,
    card: int,
    kernel: Kernel,
    rows: pd.DataFrame,
    constants: np.ndarray | None = None,
) -> np.ndarray:
    shapes = np.ascontiguousarray(rows[kernel.arguments], dtype=np.float64)
    seconds = np.empty(len(rows))
    given = None if constants is None else constants.ctypes
    model[kernel.name](card, given, shapes.ctypes, len(rows), seconds.ctypes)
    return seconds


def fit(model: ctypes.CDLL, card: int, kernel: Kernel, rows: pd.DataFrame) -> np.ndarray:
    """Minimise the relative error, with little weight on outliers."""

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        seconds = predict(model, card, kernel, rows, np.exp(logarithms))
        return np.log(seconds / rows.seconds.to_numpy())

    return np.exp(
        least_squares(residuals, np.log(kernel.first_guess), loss="cauchy", f_scale=0.1).x
    )


def report(model: ctypes.CDLL, card: int, kernel: Kernel, folder: Path) -> None:
    rows = pd.read_parquet(folder / f"{CARDS[card]}-{kernel.name}.parquet").query(kernel.selection)
    rows = rows.assign(seconds=rows.latency / 1e3)
    layers = rows[kernel.layer].to_numpy()
    wide = layers.max(axis=1) > WIDEST_FITTED
    held_out = wide | [zlib.crc32(str(layer).encode()) % 4 == 0 for layer in layers.tolist()]

    *others, bandwidth, cache = (f"{x:.4g}" for x in fit(model, card, kernel, rows[~held_out]))
    constants = f"{', '.join(others)}, {{{bandwidth}, {cache}}}"
    print(f"{CARDS[card]} {kernel.name}, fitted on {(~held_out).sum()} rows: {{{constants}}}")
    errors = (predict(model, card, kernel, rows) / rows.seconds - 1).abs()
    for name, chosen in {
        "held out": held_out,
        f"held out, over {LONG_KERNEL * 1e6:.0f} us": held_out & (rows.seconds > LONG_KERNEL),
        "wider than any fitted": wide,
    }.items():
        if chosen.any():
            median, tail = errors[chosen].quantile([0.5, 0.9])
            print(f"  {name}: {chosen.sum()} rows, median {median:.1%}, 90th percentile {tail:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        model = compile_model(Path(scratch))
        for card in range(len(CARDS)):
            for kernel in KERNELS:
                report(model, card, kernel, folder)


if __name__ == "__main__":
    main()
