"""`mirada experts`"""

import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mirada.cli.terminal import harmless, note
from mirada.core.checks import check_setting as check
from mirada.core.checks import show
from mirada.core.config.scale import MOST_WORKERS, Balancing
from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord


def experts(
    record: str,
    /,
    *,
    output: Path | None = None,
    ranks: Annotated[list[int] | None, Parameter(consume_multiple=True, negative=())] = None,
    num_redundant_experts: int | None = None,
) -> None:
    """Draw a record of the experts' load as a heat map.

    Example: mirada experts record.json --ranks 8 16

    Parameters
    ----------
    record
        A saved reply of /dump_expert_distribution_record.
    output
        A PNG file to draw in, instead of the terminal.
    ranks
        Numbers of devices. For each, it says how uneven their load would be, before and after balancing.
    num_redundant_experts
        With --ranks: further copies of experts in each layer. By default, the fewest that give all devices as many.
    """
    from mirada.cli import heat_map

    check.that(output is None or output.suffix.lower() == ".png", "--output", "a .png file", str(output))
    if num_redundant_experts is not None:
        check.integer("--num-redundant-experts", num_redundant_experts, 0, 4096)
        if not ranks:
            raise SettingError("--num-redundant-experts needs --ranks")
    read = ExpertRecord.read(record)
    loads = list(read.loads.values())
    if not any(map(any, loads)):
        raise SettingError(f"{show(record)} has no tokens; start the record, send requests, and then dump it")
    forecasts = [_forecast(loads, count, num_redundant_experts) for count in ranks or ()]
    if output:
        try:
            heat_map.picture(read).save(output, "PNG")
        except OSError as error:
            raise SettingError(f"cannot write {show(str(output))}: {error.strerror}") from None
        note(f"Wrote {output}")
    else:
        print(harmless("\n".join(heat_map.lines(read, shutil.get_terminal_size().columns, sys.stdout.encoding))))
    for forecast in forecasts:
        print(forecast)


def _forecast(loads: list[list[int]], ranks: int, redundant: int | None) -> str:
    from mirada.parallel.placement import in_order, overall_imbalance, plan

    check.integer("--ranks", ranks, 1, MOST_WORKERS)
    count = len(loads[0])
    slots = Balancing(num_redundant_experts=redundant).slots(count, ranks)
    if slots % ranks:
        fitting = slots - count + -slots % ranks
        raise SettingError(f"{ranks} ranks do not divide {slots} experts; --num-redundant-experts {fitting} would do")
    before = overall_imbalance(loads, [in_order(count, slots, ranks)] * len(loads))
    after = overall_imbalance(loads, [plan(load, slots, [0] * ranks) for load in loads])
    figures = f"the busiest has {before:.2f}x the mean load in order, and {after:.2f}x balanced"
    return f"{ranks} ranks, {slots - count} redundant: {figures}"
