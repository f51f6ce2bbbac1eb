"""What comes of acting on every row whose score reaches a threshold."""

from calibmon.stats.estimate import Estimate
from calibmon.stats.options import Options
from calibmon.stats.totals import Totals

NAMES = ("precision", "recall", "net_benefit", "cost")
NO_COSTS = "no costs are given"
NO_THRESHOLD = "with more than two classes they need a `threshold` on the confidence"


def at_threshold(labelled: Totals, options: Options) -> tuple[dict[str, Estimate], dict[str, str]]:
    """Return the metrics that the rows define, and why the others are absent."""
    odds = options.alert_threshold / (1 - options.alert_threshold)
    benefit = labelled.combined("benefit", {"true_alert": 1 + odds, "alert": -odds})
    found, undefined = {"net_benefit": benefit.symmetric("benefit")}, {}
    for name, whole, reason in (
        ("precision", "alert", "no labelled row reaches the threshold"),
        ("recall", "happened", "no labelled row is positive"),
    ):
        if labelled.mean(whole):
            found[name] = labelled.share_of("true_alert", whole)
        else:
            undefined[name] = reason
    if options.costs is None:
        return found, undefined | {"cost": NO_COSTS}
    false_alert, missed = options.costs
    prices = {"alert": false_alert, "happened": missed, "true_alert": -false_alert - missed}
    return found | {"cost": labelled.combined("cost", prices).positive("cost")}, undefined
