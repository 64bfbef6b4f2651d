"""`toolbound runs`."""

import typer

from toolbound.cli._runs import deciding, exporting, listing, resuming, showing, stats, upkeep

app = typer.Typer(help="Look at the runs in a journal, and decide on them.", no_args_is_help=True)
app.command("list")(listing.list_runs)
app.command()(showing.show)
app.command()(stats.stats)
app.command()(exporting.export)
app.command()(deciding.approve)
app.command()(deciding.deny)
app.command()(deciding.respond)
app.command()(deciding.settle)
app.command()(deciding.cancel)
app.command()(resuming.resume)
app.command()(upkeep.prune)
app.command()(upkeep.forget)
app.command()(upkeep.backup)
