"""Small files that each draw some advice from the command line, by the names that `test_advice` uses."""

import numpy as np
import pandas as pd

from tests import likert, oracle

ROWS = 400


def binary():
    return pd.DataFrame(oracle.draw_ising(3, ROWS, spread=0.5), columns=list("abc"))


def items():
    return likert.table(ROWS)[list("abc")]


def changed(frame, column, rows, value):
    frame = frame.astype({column: object})
    frame.loc[rows, column] = value
    return frame


def noise(*shape, high=2, seed=0):
    return np.random.default_rng(seed).integers(high, size=shape)


def classes(count=3, columns=9):
    """Equal classes, each of which says yes to its own share of the items."""
    chance = np.where(np.arange(columns) % count == noise(ROWS, 1, high=count), 0.9, 0.1)
    return pd.DataFrame((np.random.default_rng(1).random(chance.shape) < chance) * 1).add_prefix("q")


def steps(symbols="abc"):
    return pd.DataFrame(np.array(list(symbols))[noise(30, 6, high=len(symbols))]).add_prefix("s")


def visits():
    return pd.DataFrame({"id": np.arange(180) // 6, "wave": np.arange(180) % 6, "mood": steps().to_numpy().ravel()})


def extremes():
    """Half of the rows choose only the ends of the scale, and the others only its middle."""
    answers = np.where(noise(ROWS, 1, seed=1), 3 * noise(ROWS, 3), 1 + noise(ROWS, 3))
    return pd.DataFrame(answers + 1, columns=list("abc"))


def all_or_some():
    """A fifth of the rows say yes to exactly half of the items."""
    rows = noise(2000, 8)
    rows[:400] = np.random.default_rng(0).permuted(np.tile([0, 1], (400, 4)), axis=1)
    return pd.DataFrame(rows).add_prefix("q").sample(frac=1, random_state=0)


def family(letters="ACGU", odd=""):
    rows = ["".join(row) for row in np.array(list(letters))[noise(200, 4, high=len(letters))]]
    return "".join(f">s{i}\n{row}\n" for i, row in enumerate(rows + [odd] * bool(odd)))


def two_subfamilies():
    """They differ in most columns, and each has little variety, so no chain crosses from one to the other."""
    rng = np.random.default_rng(0)
    rows = rng.integers(4, size=(2, 50))[(rng.random(200) < 0.2) * 1]
    rows = np.where(rng.random(rows.shape) < 0.05, rng.integers(4, size=rows.shape), rows)
    return "".join(f">s{i}\n{''.join(row)}\n" for i, row in enumerate(np.array(list("ACGU"))[rows]))


def images(rows=1, high=2, hidden=None):
    """Strips of 200 cells, with every 20th cell `hidden` if that is given."""
    cells = noise(rows, 200, high=high).astype(object)
    if hidden is not None:
        cells[:, 1::20] = hidden
    return pd.DataFrame(cells).add_prefix("x")


def text(frame, **options):
    return frame.to_csv(index=False, **options)


def with_second_row(row):
    return text(binary()).replace("\n", f"\n{row}\n", 1)


def graph(leaves, states):
    edges, observed = [["h", leaf] for leaf in leaves], "".join(f"{leaf} = 2\n" for leaf in leaves)
    return f"directed = true\nedges = {edges}\n[hidden]\nh = {states}\n[observed]\n{observed}"


def write_sheets(path):
    with pd.ExcelWriter(path) as book:
        binary()[:100].to_excel(book, sheet_name="pilot", index=False)
        binary().to_excel(book, sheet_name="main", index=False)


def sexes(frame):
    return frame.assign(sex=np.where(noise(len(frame), seed=2), "f", "m"))


# Each gives a table, a text, or a function that writes to a path.
FILES = {
    "binary": binary,
    "likert": items,
    "words": lambda: items().replace({1: "never", 2: "rarely", 3: "often", 4: "always"}),
    "nines": lambda: changed(binary(), "a", [3, 7], 9),
    "threes": lambda: changed(binary(), "a", [3, 7], 2),
    "likert_nines": lambda: changed(items(), "a", range(0, ROWS, 9), 9),
    "refused": lambda: changed(items(), "a", [3], "refused"),
    "stray_word": lambda: changed(items(), "a", [3], "oops"),
    "no_opinion": lambda: changed(items(), "a", range(0, ROWS, 9), "No opinion"),
    "regions": lambda: changed(likert.table(ROWS)[["a", "b", "region"]], "region", range(0, ROWS, 5), "North"),
    "counted": lambda: binary().assign(count=1 + noise(ROWS, high=5)),
    "weighted": lambda: binary().assign(weight=1.5 + noise(ROWS)),
    "sexes": lambda: sexes(binary()),
    "mixed": lambda: sexes(items()),
    "gaps": lambda: changed(binary(), "a", range(0, ROWS, 9), None),
    "wide_gaps": lambda: changed(changed(binary(), "a", range(0, ROWS, 9), None), "b", range(0, ROWS, 6), None),
    "no_whole_row": lambda: changed(changed(binary(), "a", range(0, ROWS, 2), None), "b", range(1, ROWS, 2), None),
    "image": lambda: text(images(), header=False),
    "image_nines": lambda: images(hidden=9),
    "image_minus": lambda: images(hidden=-1),
    "image_gaps": lambda: images(hidden=""),
    "images_gaps": lambda: images(12).mask(noise(12, 200, high=5, seed=1) == 0),
    "images_gap": lambda: changed(images(12), "x0", [0], None),
    "strip": lambda: "".join(f"x{site},x{site + 1}\n" for site in range(199)),
    "boxes": lambda: binary().assign(c=binary().c.map({1: "ticked"})),
    "twins": lambda: pd.concat([binary(), binary().c.rename("x"), binary().b.rename("x")], axis=1),
    "copy": lambda: binary().assign(c=binary().a),
    "sorted": lambda: binary().loc[np.arange(ROWS) // 4].assign(home=np.arange(ROWS) // 4),
    "raster": lambda: text(binary().T, header=False),
    "titled_raster": lambda: "Spikes\n" + text(binary().T, header=False),
    "numbered": lambda: text(items().set_axis([1, 2, 3], axis=1)),
    "two_named": lambda: text(binary().iloc[:, :2].set_axis([1, 0], axis=1)),
    "unclear": lambda: text(
        binary().replace({0: "red", 1: "blue"}).assign(c=binary().c.map({0: "up", 1: "down"}))
    ).replace("a,b,c", "red,blue,up"),
    "questions": lambda: with_second_row(",".join(f'"{{""ImportId"":""QID{n}""}}"' for n in range(3))),
    "two_headers": lambda: with_second_row("x,y,z"),
    "aged": lambda: changed(likert.table(ROWS), "age", [3, 7], -99),
    "bands": lambda: changed(likert.table(ROWS).assign(age=20 + 10 * noise(ROWS)), "age", range(0, ROWS, 5), "40+"),
    "region_missing": lambda: changed(likert.table(ROWS), "region", [3, 7], "missing"),
    "one_region": lambda: likert.table(ROWS).assign(region="north"),
    "extremes": extremes,
    "all_or_some": all_or_some,
    "classes": classes,
    "classes_flat": lambda: classes().assign(
        age=noise(ROWS, high=50, seed=3), year=2020, note=[1] + [None] * (ROWS - 1)
    ),
    "visits": visits,
    "visits_wide": lambda: visits().assign(sleep=visits().mood[::-1].to_numpy()),
    "visits_uneven": lambda: visits().assign(wave=visits().wave ** 1.5),
    "diary": lambda: visits().assign(wave=np.arange(180)).drop(columns="id"),
    "steps": steps,
    "steps_sex": lambda: sexes(steps()),
    "steps_site": lambda: steps().assign(site="Leeds"),
    "steps_id": lambda: steps()[["s0"]].assign(person=range(30)),
    "steps_padded": lambda: changed(steps(), "s5", range(9), "%"),
    "steps_starred": lambda: changed(steps(), "s2", range(9), "*"),
    "steps_minus": lambda: changed(steps("012"), "s5", range(9), -1),
    "rna": family,
    "rna_odd": lambda: family("ACGU-", "ACNU"),
    "peptides": lambda: family("ACGT"),
    "three_states": lambda: graph(classes(columns=5), 3),
    "few_items": lambda: classes(columns=5),
    "two_states": lambda: graph(classes(), 2),
    "halves": lambda: classes(2).mask(np.arange(9) % 2 == np.arange(ROWS)[:, None] % 2).assign(q8=classes(2).q8),
    "many_optima": lambda: pd.DataFrame(noise(100, 12)).add_prefix("q"),
    "fifteen": lambda: sexes(pd.DataFrame(noise(2000, 15)).add_prefix("q")),
    "wide": lambda: pd.DataFrame(noise(ROWS, 175)).add_prefix("q"),
    "own.py": lambda: "import ebmjax as ebm\nmodel = ebm.Ising(2)\n",
    "magnet.py": lambda: "import ebmjax as ebm\nmodel = ebm.Ising(40, tied=True)\n",
    "two_modes": lambda: "field,coupling\n-3.85,0.2\n",
    "two_sheets.xlsx": lambda: write_sheets,
    "table.parquet": lambda: binary().to_parquet,
}

# The commands that write saved results.
SAVED = {
    "ising_fit": "fit @binary",
    "words_fit": "fit @words --model ordinal --levels never,rarely,often,always",
    "crf_fit": "fit @sexes --model crf --features sex",
    "classes_fit": "latent classes @classes -k 2 --starts 3",
    "hmm_fit": "latent hmm @steps -k 1",
    "family_fit": "contacts @rna --l2 1",
}
