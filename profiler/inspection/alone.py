"""The program that Nsight Compute runs: one instance's launch, on the data that is timed."""

import pickle
import sys
from pathlib import Path

import torch

from ckprof.ops.data import Source
from ckprof.profiler.core.offers import Candidates
from ckprof.profiler.core.settings import Settings
from ckprof.profiler.measure.buffers import Buffers
from ckprof.profiler.measure.device import Device
from ckprof.profiler.measure.trial import Trial
from ckprof.profiler.selection.catalogue import Catalogue


def launch_alone(candidates: Candidates, key: str, settings: Settings) -> None:
    device, problem, selection = Device(settings.device), candidates.problem, settings.selection
    instance = Catalogue(selection, selection.pools).instances_of(candidates, device.target)[key]
    trial = Trial(instance, problem, Buffers(problem, device.torch), device)
    # A first launch may compile and autotune.
    trial.run(Source(problem, device.torch, settings.seed).timing(settings.data))
    with torch.cuda.profiler.profile():
        trial.launch()
        device.synchronize()


if __name__ == "__main__":
    launch_alone(*pickle.loads(Path(sys.argv[1]).read_bytes()))
