"""A user's alias follows the monitor's committed events, and is watched for other moves."""

import shlex

from calibmon.clock import as_text
from calibmon.state.events import Event, State
from calibmon.store import registry
from calibmon.store.failures import unless_gone
from calibmon.store.ledger import Ledger
from calibmon.store.registry import Version

_TAGS = {"promotion": ("promoted", "replaced"), "rollback": ("rolled_back", "restored")}


def settle_alias(ledger: Ledger, event: Event) -> None:
    """Make the registry agree with a promotion or a rollback. Any process may repeat this."""
    if event.kind not in _TAGS:
        return
    is_promotion, client = event.kind == "promotion", ledger.root.client
    baseline = ledger.files.baseline(event.state.baseline_id if is_promotion else event.key)
    promotion, model = baseline.promotion, baseline.model
    assert promotion and model and model.name and model.version
    name, alias, own, other = model.name, promotion.alias, model.version, promotion.version_before
    source, target = (other, own) if is_promotion else (own, other)
    # Neither a later event nor somebody's own move of the alias is undone.
    holder = registry.number_at(client, name, alias)
    if ledger.head()[0] == event and holder in (source, None) and holder != target:
        with unless_gone():
            registry.move_alias(client, name, alias, target)
    run, way = (
        ledger.root.sibling(event.run_id),
        [f"version {n}" if n else "no version" for n in (source, target)],
    )
    told = (
        f"{as_text(event.time)}, by {run.user()}: the monitor {ledger.name!r} moved the alias "
        f"{alias!r} from {way[0]} to {way[1]}. See {run.link()}"
    )
    for number, tag in zip(dict.fromkeys((own, other)), _TAGS[event.kind], strict=False):
        if number is not None:
            with unless_gone():
                registry.tag_version(client, name, number, f"calibmon.{tag}", told)


def moved_alias(ledger: Ledger, state: State) -> str | None:
    """Return a sentence if the alias that the monitor follows now serves another version."""
    baselines = list(map(ledger.files.baseline, state.baselines[:1] + state.baselines[1:][-1:]))
    watched = {(own.model.name, own.model.version) for own in baselines if own.model}
    for baseline in reversed(baselines):
        if (model := baseline.model) is None or model.name is None or model.version is None:
            continue
        followed = baseline.promotion.alias if baseline.promotion else model.alias
        alias = followed or baseline.settings["alias"]
        holder = registry.version_if_visible(ledger.root.client, model.name, alias)
        # A monitor that was given a number may watch a challenger, so only a later version counts.
        if holder is None or not (followed or int(holder.number) > int(model.version)):
            continue
        if baseline.promotion:
            has_moved = holder.number != model.version
        else:
            is_own = holder.tags.get(registry.MONITOR_TAG) == ledger.name
            has_moved = not is_own and (holder.name, holder.number) not in watched
        if has_moved:
            return (
                f"The alias {alias!r} has moved to version {holder.number} of {holder.name!r}, and "
                f"the monitor still watches {baselines[-1].model}. To follow it: "
                f"{following_command(ledger, holder, alias)}"
            )
    return None


def following_command(ledger: Ledger, holder: Version, alias: str) -> str:
    name, uri = shlex.quote(ledger.name), shlex.quote(f"models:/{holder.name}@{alias}")
    return f"calibmon init --replace --name {name} --model {uri} --reference FILE"
