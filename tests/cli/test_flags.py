import typer

from ebmjax.cli import app

# The flags whose spelling is not their parameter's name.
SPELLED = {
    "as_json": ["--json"],
    "estimators": ["--estimators", "--estimator"],
    "k": ["-k"],
    "n": ["-n"],
    "saved": ["--fit"],
}
READING = {"--header", "--header-rows", "--delimiter", "--skip", "--sheet", "--checkboxes", "--transpose"}


def options(command, path=()):
    """Each command's options, by its words."""
    found = {path: [parameter for parameter in command.params if parameter.param_type_name == "option"]}
    for name, child in getattr(command, "commands", {}).items():
        found |= options(child, (*path, name))
    return found


OPTIONS = options(typer.main.get_command(app))


def test_every_flag_is_spelled_as_its_parameter_whatever_its_metavar():
    every = [option for own in OPTIONS.values() for option in own]
    assert {"csv", "rule"} < {option.name for option in every}
    for option in every:
        assert option.opts == SPELLED.get(option.name, ["--" + option.name.replace("_", "-")])


def test_every_command_that_reads_a_table_has_all_the_reading_flags():
    for path in [("fit",), ("score",), ("efficiency",), ("latent", "classes"), ("latent", "hmm"), ("latent", "graph")]:
        assert {flag for option in OPTIONS[path] for flag in option.opts} > READING
