"""The module paths under which recordings pickled by 0.1.0 name the public classes."""

from deltastats.api.recording import Recording
from deltastats.recording.accumulator import Accumulator
from deltastats.recording.migrations import register_pickle_modules

register_pickle_modules(
    __name__, {"accumulator.Accumulator": Accumulator, "recording.Recording": Recording}
)
