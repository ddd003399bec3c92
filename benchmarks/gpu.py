"""The time that the calls which take a device need on the CPU and on a GPU."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from shared import bsds_images, bsds_parser, print_table, timed

import dpyseg
from dpyseg.models import RLDA, MultiImageDPY
from dpyseg.preprocessing import Corpus, Watershed


def seconds(call: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """The mean for each input, after a first call that loads and compiles what is needed."""

    def finished(each: Any) -> None:
        call(each)
        torch.cuda.synchronize()

    finished(inputs[0])
    return fmean(timed(finished, each)[1] for each in inputs)


def main() -> None:
    parser = bsds_parser(__doc__)
    images = bsds_images(parser.parse_args())
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    threads = torch.get_num_threads()
    print(f"{torch.cuda.get_device_name()}, {threads} threads, torch {torch.__version__}")
    rows = []

    def add(name: str, cpu: float, gpu: float) -> None:
        rows.append([name, f"{cpu:.3f}", f"{gpu:.3f}", f"{cpu / gpu:.2f}"])
        print(*rows[-1], flush=True)

    def compare(name: str, call: Callable[..., Any], inputs: Sequence[Any]) -> None:
        add(name, *(seconds(partial(call, device=device), inputs) for device in ("cpu", "cuda")))

    for count in (1000, 10_000):
        segment = partial(dpyseg.segment, superpixels=Watershed(count))
        compare(f"`segment`, {count:,} superpixels", segment, images)
    data, corpus = dpyseg.preprocess(images[:4]), Corpus.of(images)
    compare(
        f"`fit` of `MultiImageDPY`, {len(data)} images",
        partial(dpyseg.fit, MultiImageDPY()),
        [data],
    )
    for top in (128, 1024):
        fit = partial(dpyseg.fit, RLDA((128, top)), steps=60)
        compare(f"`fit` of `RLDA((128, {top}))`, 60 steps", fit, [corpus])
        extractor = dpyseg.fit(RLDA((128, top)), corpus, steps=60, device="cuda").extractor
        times = (seconds(extractor.to(device), images) for device in ("cpu", "cuda"))
        add(f"Features of one image, 128 + {top:,} topics", *times)
    print_table(["Call", "CPU, seconds", "GPU, seconds", "Speed-up"], rows)


if __name__ == "__main__":
    main()
