"""The mean of a few measurements, and its 95% confidence interval."""

import math
import statistics

from .turns import Figures

STUDENT_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306}
"""By the number of measurements."""


def estimate(rounds_us: list[float]) -> Figures:
    mean, count = statistics.fmean(rounds_us), len(rounds_us)
    margin = STUDENT_T[count] * statistics.stdev(rounds_us) / math.sqrt(count)
    return {"us": mean, "us_ci": [mean - margin, mean + margin], "rounds_us": rounds_us}


def time_text(row: Figures) -> str:
    if "failed" in row:
        return "failed"
    decimals = (row["us"] < 10) + (row["us"] < 100)
    return f"{row['us']:,.{decimals}f} ± {row['us_ci'][1] - row['us']:,.{decimals}f}"
