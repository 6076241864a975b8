import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of an experiment file.

    With it, an editor completes keys and marks mistakes. `hpckit init` sets this up for a new file.

    \b
    Examples:
      hpckit schema > .hpckit-schema.json
    """
    import json

    from hpckit.spec.schema import experiment_schema

    click.echo(json.dumps(experiment_schema(), indent=1))
