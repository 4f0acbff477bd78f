"""The names that the `deltastats` package exports. It imports this module on first use."""

from deltastats.api.checking import CheckResult as CheckResult
from deltastats.api.checking import Comparison as Comparison
from deltastats.api.checking import check as check
from deltastats.api.checking import compare as compare
from deltastats.api.fixing import FixResult as FixResult
from deltastats.api.fixing import fix as fix
from deltastats.api.measure import compute as compute
from deltastats.api.measure import load as load
from deltastats.api.recipe import Recipe as Recipe
from deltastats.api.recording import Recording as Recording
from deltastats.api.recording import record as record
from deltastats.api.report import Report as Report
from deltastats.api.rescaling import rescale as rescale
from deltastats.api.residuals import Residuals as Residuals
from deltastats.api.residuals import residuals as residuals
from deltastats.api.tables import boxes as boxes
from deltastats.api.tables import matches as matches
from deltastats.api.tuning import Tuning as Tuning
from deltastats.api.tuning import tune as tune
from deltastats.datasets.dataset import Dataset as Dataset
from deltastats.diagnostics.finding import Finding as Finding
from deltastats.geometry.coder import BoxCoder as BoxCoder
from deltastats.recording.accumulator import Accumulator as Accumulator
from deltastats.stats.drift import Limits as Limits
from deltastats.stats.results import Stage as Stage
from deltastats.utils.errors import InputError as InputError
