"""The report's sections on how well a classifier ranks, and how it treats each class."""

import numpy as np

from phalanx.report.page import Section, Table, panel
from phalanx.report.record import Record

_LISTED = 50


def ranking_section(record: Record) -> Section | None:
    """The precision-recall and ROC curves of the test rows."""
    curves = record.summary.get("ranking")
    if curves is None:
        return None
    recall, precision = curves["recall"], curves["precision"]
    first, axes = panel("recall", "precision")
    axes.step([0, *recall], [precision[0], *precision], where="pre")
    axes.axhline(precision[-1], color="0.6", linestyle=":")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    second, axes = panel("false-positive rate", "recall")
    axes.plot([0, *curves["false_positive_rate"]], [0, *recall])
    axes.axline((0, 0), slope=1, color="0.6", linestyle=":")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    text = "The precision-recall and ROC curves of the test rows. The dotted lines are chance."
    return Section("Ranking", text, figures=[first, second])


def class_section(record: Record) -> Section | None:
    """Test accuracy within each class, worst first."""
    if "class_accuracy" not in record.summary:
        return None
    accuracy = np.array(record.summary["class_accuracy"], float)
    names = ["negative", "positive"] if record.schema.get("positive") else record.schema["classes"]
    names = names if len(names) == len(accuracy) else range(len(accuracy))
    worst = [index for index in np.argsort(accuracy) if not np.isnan(accuracy[index])][:_LISTED]
    rows = [(str(names[index]), round(float(accuracy[index]), 4)) for index in worst]
    text = "Worst first." + (f" Only {_LISTED} are listed." if len(accuracy) > _LISTED else "")
    if record.settings["objective"]["name"] in ("auroc", "auprc"):
        text += " This objective only ranks: choose your own threshold from the curves."
    return Section("Accuracy by class", text, [Table(["class", "test accuracy"], rows)])
