"""Each message that names a flag is drawn from the command line, and its advice is followed."""

import gzip
import os
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.cli import messages, troubles


class Case(NamedTuple):
    command: str  # where @name is one of the `troubles`, and [words] are left out to follow the advice
    cause: str  # words of the message, as they stand in the source
    advice: str  # what is then added. Its first flag must be in the message.
    shows: str = "converged"  # what the output must then hold
    limits: str = ""  # which of the `LOW_LIMITS` hold


HMM, CLASSES, ORDINAL = "latent hmm -k 1", "latent classes --starts 3", "fit --model ordinal"
MAGNET = "sweep --model @magnet.py:model --thetas @two_modes --estimators pl --method gibbs --draws-each 500"
SMALL_RBM = "fit @binary --model rbm --hidden 1 --l2 1 --l2-fields 1 --no-se"
LARGE_RBM = "fit @binary --model rbm --hidden 250 --l2 1 --l2-fields 1 --no-se"
TIED = "fit --graph @strip --tied both"
ROWS = f"{troubles.ROWS} rows"
CASES = [
    # Levels and columns
    Case("fit @likert", "as on a Likert scale", "--model ordinal", "Ordinal model by pl: converged"),
    Case("fit @likert", "If they are not, use", "--model potts --l2 1", "a=2:b=2"),
    Case("fit @likert --columns a,b", "To leave the column out", "--model ordinal"),
    Case("fit @words", ", with their order in", "--levels never,rarely,often,always --model ordinal", "always → 3"),
    Case(f"{ORDINAL} @words", "Give the levels from lowest", "--levels never,rarely,often,always", "always → 3"),
    Case("fit @nines", "means missing, use", "--na 9", "398 rows"),
    Case("fit @threes", "If that level means missing", "--na 2", "398 rows"),
    Case("fit @threes", "To leave the column out", "--ignore a", "2 variables"),
    Case(f"{ORDINAL} @likert_nines", "Fitted as an answer in", "--na 9", "355 rows"),
    Case(f"{ORDINAL} @likert_nines", "Fitted as an answer in", "--levels a=1,2,3,4,9", "9 → 4"),
    Case("fit @refused --model potts --l2 1", "holds numbers, but has", "--na refused", "399 rows"),
    Case(f"{ORDINAL} @stray_word", "holds scores, but has", "--na oops", "399 rows"),
    Case(f"{ORDINAL} @stray_word", "holds scores, but has", "--levels a=1,2,3,4,oops --l2 1", "oops → 4"),
    Case(f"{ORDINAL} @no_opinion", "mean no answer, so they are", "--levels 'a=1,2,No opinion,3,4'", ROWS),
    Case("fit @regions --model potts --l2 1", "fitted as different levels", "--levels region=north,south", "south → 1"),
    Case("fit @sexes", "is alphabetical, and it sets", "--levels sex=m,f", "m → 0"),
    Case("fit @counted", "If it holds ", "--counts count", "3 variables"),
    Case("fit @weighted", "If it holds ", "--weights weight", "3 variables"),
    Case("fit @weighted", "does not look like a variable", "--ignore weight", "3 variables"),
    Case("fit @weighted", "does not look like a variable", "--columns a,b,weight", "a:weight"),
    Case("fit @boxes", 'If a blank means "not ticked"', "--checkboxes c", "3 variables"),
    Case("fit @twins", "Duplicate column name", "--ignore x", "3 variables"),
    Case("fit @sexes --model three-site", "This model has 3 sites", "--columns a,b,c"),
    Case("fit @binary --model @own.py:model", " sites, but the table has ", "--columns a,b", "a:b"),
    Case("fit @binary [--columns a,a]", "names a column twice", "--columns a,b", "a:b"),
    Case("fit @binary [--levels a=0,1,2]", " levels, but the model has ", "--levels a=0,1"),
    Case(f"{ORDINAL} @likert_nines --levels a=1,2,3,4", "which is not among its levels", "--na 9", "355 rows"),
    Case("fit @weighted --bootstrap 20 [--counts weight]", "but counts has fractions", "--weights weight"),
    Case("fit @binary --columns a,b --model @own.py:model [--hidden 2]", "is for a model given by name", ""),
    # The layout of a file
    Case("fit @binary [--header-rows -1]", "must be a whole number of at least 0", "--header-rows 1", ROWS),
    Case("fit @two_sheets.xlsx", "choose another with", "--sheet main", ROWS),
    Case("fit @table.parquet [--transpose]", "has a column for each variable", "", ROWS),
    Case("fit @raster", "so it may be transposed", "--transpose", f"{ROWS}, 3 variables"),
    Case("fit @titled_raster --transpose", "Cannot transpose the table", "--skip 1", f"{ROWS}, 3 variables"),
    Case("fit @two_named", "looks like data, so the columns", "--header", ROWS),
    Case(f"{ORDINAL} @numbered", "is taken as column names", "--no-header", "401 rows"),
    Case("fit @unclear", "holds column names or data", "--header", "red:blue"),
    Case("fit @unclear", "holds column names or data", "--no-header", "401 rows"),
    Case("fit @two_headers", "both look like headers", "--header-rows 2", "a:b"),
    Case("fit @two_headers", "both look like headers", "--skip 1", "x:y"),
    Case("fit @questions --model potts --l2 1", "If that is data, use", "--header-rows 1", "401 rows"),
    Case("fit @binary --header-rows 1 [--no-header]", " contradicts ", "", ROWS),
    # Missing cells
    Case("fit @gaps [--missing ignore]", "is for pl on a Potts model", "--missing marginalize", ROWS),
    Case("fit @gaps --missing marginalize [--max-missing -1]", "missing cells may have at most", "--max-missing 1"),
    Case("fit @gaps", "To use partial rows", "--missing marginalize", ROWS),
    Case("fit @gaps [--estimator nodewise]", "A nodewise fit cannot", "--estimator pl --missing marginalize", ROWS),
    Case("fit @gaps --missing marginalize [--estimator nodewise]", "nodewise has no joint", "--estimator pl", ROWS),
    Case("fit @gaps --estimator nodewise [--missing marginalize]", "nodewise has no joint", "--missing drop"),
    Case("fit @gaps --max-missing 1", " applies only with ", "--missing marginalize", ROWS),
    Case("fit @wide_gaps --missing marginalize [--max-missing 1]", "To use more, give", "--max-missing 2", ROWS),
    Case("fit @no_whole_row", "Most cells are missing in", "--ignore a", "200 rows"),
    Case("fit @no_whole_row --stream", "Leave out the columns with most blanks", "--ignore a", "200 rows"),
    # Images
    Case("fit @image --graph @strip", "If it is one image or network", "--tied both", "1 row, 200 variables"),
    Case(f"{TIED} @image_nines", "Tied sites share their levels", "--na 9", "Used 170 of 200 sites"),
    Case(f"{TIED} @image_minus", "Read -1 as missing", "--na -1", "Used 170 of 200 sites"),
    Case(f"{TIED} @image_minus --model potts", "may be a state or a mask", "--na -1", "Used 170 of 200 sites"),
    Case(
        f"{TIED} @image_gaps --missing skip [--estimator sml]",
        "can only be skipped",
        "--estimator pl",
        "Used 170 of 200 sites",
    ),
    Case(f"{TIED} @images_gaps", "If each site has few neighbors", "--missing skip", "of 2,400 sites"),
    Case(f"{TIED} @images_gap", "if each site has few neighbors", "--missing skip", "Used 2,398 of 2,400 sites"),
    # Covariates
    Case("fit @sexes --model crf --features sex", "compared with sex = f", "--levels sex=m,f", "a~sex=f"),
    Case("fit @sexes --columns a,b --model @own.py:model [--features sex]", "takes no y or features", ""),
    Case(f"{ORDINAL} @region_missing --features age,region", "Fitted as an answer", "--na region=missing", "398 rows"),
    Case("fit @sexes --model crf", "A CRF needs features", "--features sex", "a~sex=m"),
    Case(f"{ORDINAL} @aged --features age,region", "far from its others", "--na age=-99", "398 rows"),
    Case(f"{ORDINAL} @bands --features age,region", "must hold numbers", "--levels age=20,30,40+", "a~age=40+"),
    Case(f"{ORDINAL} @one_region [--features age,region]", "A covariate of categories needs", "--features age"),
    Case(f"{CLASSES} -k 2 @classes_flat --columns q0..q8 [--features age,year]", "own intercept", "--features age"),
    Case(f"{CLASSES} -k 2 @classes_flat --columns q0..q8 [--features age,note]", "the emptiest", "--features age"),
    # Fits that fail, and doubts about those that do not
    Case(f"{SMALL_RBM} [--select ebic]", "which hidden units never leave", "--l1 0.1"),
    Case(LARGE_RBM, " lists every parameter.", "--full", "h249"),
    Case("fit @binary [--l2 10]", "if you expect such values", ""),
    Case("fit @binary [--tol -1]", "must be a positive number, not", "--tol 0.001"),
    Case("fit @binary [--max-steps -1]", "must be a whole number, at least 0", "--max-steps 50"),
    Case("fit @copy", "leave out a column, or try", "--l2 1"),
    Case("fit @binary [--max-steps 1]", "the Newton decrement is", "--max-steps 50"),
    Case(f"{ORDINAL} @likert --levels 1,2,3,4,5", "leaves the fields unpenalised", "--l2 1 --l2-fields 0.1"),
    Case("fit @likert --model potts --gauge full", "The full gauge has redundant", "--l2-fields 0.01 --l2 1"),
    Case("fit @binary --model rbm --l2 1", " needs --", "--hidden 1 --l2-fields 1 --no-se"),
    Case("fit @binary --estimator sml [--max-steps 2]", "or SML's chains or sweeps", "--max-steps 5000"),
    Case("fit @sorted --ignore home", "For rows in time order", "--lags auto"),
    Case("fit @sorted [--ignore home]", "For rows in time order", "--clusters home"),
    Case("fit @sorted --clusters home [--select ebic]", "EBIC counts the rows", "--select cv-1se"),
    Case("fit @sorted --clusters home --select cv [--folds 200]", " folds, but only ", "--folds 5"),
    Case(f"{ORDINAL} @extremes --check", "An ordinal edge ties only", "--model potts --l2 1"),
    Case("fit @all_or_some --check", ", or latent classes", "--model kpairwise"),
    Case(f"{ORDINAL} @mixed --centrality", "To compare them, use", "--standardised", "strength"),
    # Groups
    Case("fit @fifteen --by sex --test wald", "To list them, use", "--full", "q14 "),
    Case("fit @sexes --by sex --l2 1 [--test wald]", "A penalty shrinks a smaller", "--test permutation"),
    Case("fit @sexes --by sex --test permutation [--permutations 19]", "no p_holm can fall", "--permutations 199"),
    Case("fit @sexes --by sex --lags 2 [--test permutation]", "cannot be permuted", "--test wald"),
    Case("fit @weighted --weights weight --by c [--test permutation]", "Permutations take the weights", "--test wald"),
    Case("fit @copy --by b --permutations 99", "Without a penalty the fit to", "--l2 1"),
    # Flags that need, or exclude, another
    Case("fit @binary --rule or", "--estimator nodewise, and --select", "--estimator nodewise --select ebic"),
    Case("fit @binary --groups first=a..b", "--centrality, --plot or --report", "--centrality", "bridge"),
    Case("fit @binary --centrality [--groups a,b]", "--groups takes NAME=A,B", "--groups first=a,b", "bridge"),
    Case("fit @binary --centrality [--model boltzmann --order 3]", "--corrected and --centrality need", ""),
    Case("fit @binary --standardised --plot @out.png [--model boltzmann --order 3]", "--standardised need", ""),
    Case("fit @binary --levels 0,1 [--levels a=1,0]", "Give --levels once", ""),
    Case("sample @ising_fit -n 3 [--clamp a]", "--clamp takes COL=LABEL", "--clamp a=1", "a,b,c\n1,"),
    Case("sample @crf_fit", "This model is conditional", "--features @sexes", "a,b,c"),
    Case("sample @hmm_fit -n 3", "--length gives the steps", "--length 2", "2"),
    Case("sample @classes_fit -n 3 [--clamp q0=1]", "A latent model's rows are drawn whole", "", "q8"),
    Case("sample @classes_fit -n 3 [--method gibbs]", "are always exact", "", "q8"),
    Case("sample @family_fit -n 3 [--length 2]", "A family's sequences are drawn whole", "", ">"),
    Case("score @classes_fit @classes [--kind criterion]", "Leave out --kind", "", "nats"),
    Case("[score] @family_fit [@rna]", "holds a family's contacts", "contacts --sequences @rna", "s199"),
    # Latent classes and HMMs
    Case(f"{CLASSES} @classes [-k 1..2]", "at the edge of the range", "-k 1..4", "3 latent classes"),
    Case(f"{CLASSES} @classes --check [-k 2]", "still depend on each other", "-k 3"),
    Case(f"{CLASSES} @classes --lr-test 4 [-k 3]", "--lr-test compares each k", "-k 1..4", "BLRT"),
    Case(f"{CLASSES} @classes -k 2 [--max-steps 1]", " EM steps, so no standard", "--max-steps 1000"),
    Case("latent classes @many_optima -k 5 [--starts 2]", "Only one of ", "--starts 200"),
    Case(f"{HMM} @visits", "This looks like a long table", "--id id --time wave", "30 sequences"),
    Case(
        f"{HMM} @visits --id id --columns mood", "as consecutive steps, in the table's", "--time wave", "30 sequences"
    ),
    Case(f"{HMM} @visits --time wave --columns mood", "If there are several sequences", "--id id", "30 sequences"),
    Case(f"{HMM} @visits_wide --id id --time wave", "needs one column of symbols", "--columns mood", "30 sequences"),
    Case(f"{HMM} @visits_uneven --id id --columns mood [--time wave]", "are unevenly spaced: a", "", "30 sequences"),
    Case(f"{HMM} @diary --columns mood", "The rows are taken as consecutive", "--time wave", "1 sequence"),
    Case(f"{HMM} @steps_id [--id person]", "so there are no sequences", ""),
    Case(f"{HMM} @steps_sex", "shares no label with the others", "--ignore sex"),
    Case(f"{HMM} @steps_site", "which no other column has", "--ignore site"),
    Case(f"{HMM} @steps [--ignore s0..s5]", "No column is left to hold", "--columns s0..s5"),
    Case(f"{HMM} @steps [--na s0=a]", "All the steps share their symbols", "--na a"),
    Case(f"{HMM} @steps_padded", "as TraMineR means it", "--levels a,b,c,%", "%"),
    Case(f"{HMM} @steps_starred", "If it is TraMineR's mark", "--na '*'"),
    Case(f"{HMM} @steps_minus", "If it is padding", "--na -1"),
    Case("latent graph @three_states @few_items", "Moments cannot identify", "--no-moments", "likelihood"),
    Case("latent graph @two_states @halves", "whose moments the plan needs", "--no-moments", "likelihood"),
    Case("latent classes @classes -k 2 [--starts -1]", "is the number of random starts", "--starts 3"),
    Case("latent graph @two_states @classes --no-moments [--no-polish]", "A fit needs EM or moments", "", "likelihood"),
    # Sequence families
    Case("contacts @rna_odd", "To read them as gaps", "--other-letters gap", "201"),
    Case("contacts @peptides", "The letters were read as", "--alphabet protein", "1 - 2"),
    Case("contacts @rna [--alphabet XY]", "Every sequence has", "--alphabet rna", "1 - 2"),
    Case("contacts @rna_odd --estimator sml [--gaps ignore]", "sml draws whole sequences", "", "1 - 2"),
    Case("contacts @rna_odd --check @out.png [--gaps ignore]", "--check compares whole sequences", "", "correlate"),
    Case("contacts @family_fit --check @out.png", "on a saved result needs --family", "--family @rna", "correlate"),
    Case("contacts @family_fit --sequences @rna --mutations all", "each print a table", "--json", "mutations"),
    Case("contacts @family_fit --mutations all [--mutants @rna]", "--mutants prints its own table", "", "score"),
    # The laboratory
    Case("efficiency @copy --estimators pl,ml", " Add a penalty with ", "--l2 1", "Use "),
    Case("sweep --sites 3 --draws 4 [--fit @ising_fit]", "Give only one of --draws", "", "pl"),
    Case("sweep --fit @ising_fit --l2 1", "--l2 and --select need --rows", "--rows 200", "pl"),
    Case("sweep --fit @ising_fit [--rows 2.5]", "--rows takes whole numbers", "--rows 100,1000", "pl"),
    Case("sweep --fit @ising_fit --rows 20", "because a table was separated", "--l2 1", "pl"),
    Case("sweep --sites 3 --draws 4 --statistics trace", "The statistics go only to a file", "--out @out.csv", "pl"),
    Case("sweep --model ising --sites 25 --draws 1 --scale 0 --estimators pl", "to enumerate", "--method gibbs", "pl"),
    Case("sweep --draws 2 --method gibbs [--draws-each 5]", " draws are too few for ", "--draws-each 2000", "pl"),
    Case("sweep [--fit @crf_fit]", "--fit needs a fit that", "--fit @ising_fit", "pl"),
    Case("sweep --model @own.py:model --draws 2 [--sites 3]", "has its own sizes", "", "pl"),
    Case(f"{MAGNET} [--sweeps 1]", "The tempered chains did not mix", "--sweeps 200", "Monte Carlo error"),
    # Large problems, which small ones stand for under `LOW_LIMITS`
    Case("fit @binary", "With this many parameters", "--se", "a:b", "errors unasked"),
    Case("fit @wide --l2 10", "too many parameters for all standard", "--errors q0:q1", "q0:q1"),
    Case("fit @wide --columns q0..q129 --l2 10 --estimator nodewise", "For chosen ones", "--errors q0:q1", "q0:q1"),
    Case("fit @wide --l2 10 [--se]", "which never forms it", "--errors q0:q1", "q0:q1"),
    Case("fit @sexes --by sex [--test wald]", "parameters for an overall Wald", "--test permutation", "a:b", "a test"),
    Case(f"{TIED} @image --estimator composite", "To draw them anyway", "--se", "errors from draws", "draws unasked"),
    Case("latent graph @two_states @classes", "since it would be slow", "--polish", "converged", "EM unasked"),
]

LOW_LIMITS = {
    "errors unasked": {"printed_error_parameters": 3},
    "a test": {"joint_test_parameters": 2},
    "draws unasked": {"affordable_draws_work": 0},
    "EM unasked": {"em_work": 0},
}

# Words of the messages that have no case here, with where they are tested or why they are not.
ELSEWHERE = {
    "Some answers are much rarer in one group": "analysis/test_calibration.py",
    " in effect: the largest holds": "inference/test_small_samples.py",
    "counts the edges between groups": "analysis/test_nodes.py",
    "The classes do not reproduce": "the case of dependent items follows the same advice",
    "fewer would fail": "the case of a fit to a copied column follows the same advice",
    "For a model to sample from": "cli/test_use.py",
    "Give allowed rows as": "sampling/test_bounds.py; score has no flag for it",
    "without typical rows to anneal": "sampling/test_bounds.py; score has no flag for it",
    "a lasso needs its strength": "procedures/test_selection.py",
    " chains have not mixed": "sampling/test_sampling.py and theory/test_covariance.py",
    **dict.fromkeys(
        ["must be from 1 to", "may be at most", "Fit a hidden Markov", "selection_path draws"], "no advice"
    ),
    "For another reference, put it first": "the case for `sex = f`, since the note stays but names the new reference",
    "Raise {}, or add a penalty with": "the case for `the Newton decrement is`",
    "Try more, as with": "the case for `still depend on each other`",
    "With a penalty, such as": "the case for `Without a penalty the fit to`, whose remedy is the same",
    "A moment estimate has no standard errors": "the case for `since it would be slow`",
    "the model has not equilibrated": "no case: only a long run of sml stalls",
    "Hold some fixed with {}, or add": "procedures/test_one_row.py",
    "Raise {}, or use another kernel": "procedures/test_one_row.py",
    "The path would hold over": "no case: it takes over a million parameters",
    "so their states are unclear": "data/test_table.py",
    "The rows look padded": "data/test_answers.py",
    "since y is missing in them": "fitting/test_narrow_graphs.py",
    "whose joint states are too many to list": "fitting/test_narrow_graphs.py",
    "Maximum likelihood (ml) sums over all states": "fitting/test_narrow_graphs.py",
    "put yes before no": "data/test_answers.py",
    "If they are one answer": "io/test_exports.py",
    "the order of the categories of": "io/test_labelled_files.py",
    "labelled N/A or the like": "data/test_value_labels.py",
    "need all the rows in each process": "io/test_streams.py",
    "so they get one slope": "models/test_covariates.py",
    "which no fitted row had": "fitting/test_empty_levels.py",
    "needs the table in memory, and this": "fitting/test_scale.py",
    "Fit the largest clusters apart": "inference/test_small_samples.py",
    "more rows than parameters per variable": "no advice",
    " has a group for ": "analysis/test_groups.py",
    "the model copies it": "analysis/test_generative.py",
    **dict.fromkeys(
        [
            "at the starting parameters",
            "Check that the energy is smooth",
            "Hold some fixed with",
            "holds every parameter",
            "no solver could move it",
            "float32 would lose the",
            "shares no parameter name",
            "The processes have different tables",
            "exact moments have none",
            "The criterion or its gradient is NaN",
            "has no finite slope to follow",
            "Start from a joint fit",
            "is for one criterion by minibatches",
            "needs a stochastic optimizer",
            "a fit stops before the optimum",
            "To train for longer",
            "needs a table of several rows, with no skipped sites",
            "or too weakly to compute",
        ],
        "no case: they concern a user's own energy, or what only Python can pass",
    ),
    "--distributed cannot find": "test_devices.py, which sets those variables",
    **dict.fromkeys(["out of memory", "holds over 2 GiB", "come from draws", "Its training chains match"], "below"),
}


@pytest.fixture
def run(cli, tmp_path):
    def path(match):
        name = match[1]
        if not (file := tmp_path / name).exists() and name in troubles.SAVED:
            assert call(f"{troubles.SAVED[name]} --out {file}")[0] == 0
        elif name in troubles.FILES and callable(made := troubles.FILES[name]()):
            made(file)
        elif name in troubles.FILES:
            file.write_text(made if isinstance(made, str) else troubles.text(made), "utf-8")
        return str(file)

    def call(command):
        code, out, err = cli(*shlex.split(re.sub(r"@([\w.]+)", path, command)))
        return code, out + err

    return call


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.cause} {case.advice}")
def test_the_advice_works(run, case, set_limits):
    set_limits(**LOW_LIMITS.get(case.limits, {}))
    _, said = run(re.sub(r"[\[\]]", "", case.command))
    lines = [line for line in said.splitlines() if case.cause in line]
    assert lines, said
    assert not messages.python_keywords(said)
    assert "".join(re.findall(r"(?<!\S)-[\w-]+", case.advice)[:1]) in " ".join(lines)
    verb = re.match(r"([a-z]+ )?", case.advice)[0]
    code, said = run(verb + re.sub(r"\[.*?\]", "", case.command) + " " + case.advice.removeprefix(verb))
    assert code == 0 and case.cause not in said and case.shows in said, said


def refuse_large_reads(read):
    def read_if_small(file, size):
        if size > 1000:
            raise MemoryError
        return read(file, size)

    return read_if_small


@pytest.mark.parametrize("cause", ["holds over 2 GiB", "out of memory"])
def test_a_table_that_is_too_long_to_read_can_be_streamed(run, monkeypatch, set_limits, tmp_path, cause):
    troubles.binary().to_csv(tmp_path / "packed.gz", index=False)  # It passes the limit only once it is unpacked.
    set_limits(piece_bytes=500, file_bytes=1000)
    if cause == "out of memory":
        monkeypatch.setattr(gzip.GzipFile, "read", refuse_large_reads(gzip.GzipFile.read))
    code, said = run("fit @packed.gz")
    assert code == 2 and cause in said and "--stream" in said
    code, said = run("fit @packed.gz --stream")
    assert code == 0 and ROWS in said


@pytest.mark.optimised
@pytest.mark.slow
def test_more_draws_lower_a_sweeps_monte_carlo_error(run):
    errors = []
    for draws in (1000, 16_000):
        _, said = run(f"sweep --draws 8 --scale 0.3 --estimators pl --method gibbs --draws-each {draws}")
        errors.append(float(re.search(r"error of log det Σ is ([\d.]+),.*Raise --draws-each", said)[1]))
    assert errors[1] < errors[0] / 2


@pytest.mark.slow
def test_codes_are_refused_by_a_fit_of_labels_which_takes_the_labels(run):
    code, said = run("score @words_fit @likert")
    assert code == 2 and "export the table with the labels" in said
    assert run("score @words_fit @words")[0] == 0


@pytest.mark.slow
def test_a_looser_tolerance_ends_a_fit_whose_fresh_chains_lag(tmp_path):
    """It runs in processes of their own, since long chains need the compiler's optimisations."""
    (family := tmp_path / "family.fa").write_text(troubles.two_subfamilies())
    script = "import ebmjax.cli, ebmjax.limits\nwith ebmjax.limits.changed_limits(sml_checks=1): ebmjax.cli.main()"
    command = [sys.executable, "-c", script, "contacts", family, "--estimator", "sml", "--identity", "1", "--tol"]
    optimised = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    tight, loose = (subprocess.run([*command, tol], env=optimised, capture_output=True) for tol in ("1.5", "5"))
    assert tight.returncode == 3 and re.search(rb"training chains match.*raising --tol", tight.stderr)
    assert loose.returncode == 0


@pytest.mark.slow
def test_each_message_that_names_a_flag_has_a_case():
    naming = [message for message in messages.in_package() if message.names_a_flag]
    assert len(naming) > 100
    assert {flag for message in naming for flag in messages.flags_in(message.text)} <= messages.FLAGS
    known = [*(case.cause for case in CASES), *ELSEWHERE]
    assert [message for message in naming if not any(words in message.text for words in known)] == []
