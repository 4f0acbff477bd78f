"""The module paths under which recordings pickled by 0.1.0 name their inner classes."""

from deltastats.recording.migrations import LegacyAttributes, register_pickle_modules

_CLASS_PATHS = ("tally.Tally", "histogram.Histogram", "moments.Moments")

register_pickle_modules(__name__, dict.fromkeys(_CLASS_PATHS, LegacyAttributes))
