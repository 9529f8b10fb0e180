"""Run by `make wheel`, outside the checkout, where only the wheel and its dependencies are installed."""

import re
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    import ebmjax as ebm

    root, installed = Path(__file__).resolve().parent.parent, Path(ebm.__file__).parent
    assert "site-packages" in installed.parts
    files = [
        {p.relative_to(top) for p in top.rglob("*.*") if p.suffix != ".pyc"} for top in (root / "ebmjax", installed)
    ]
    assert files[0] == files[1], files[0] ^ files[1]
    for page in ("README.md", "docs/proteins.md"):
        exec("".join(re.findall(r"```python\n(.*?)```", (root / page).read_text("utf-8"), re.DOTALL)), {})
    Path("family.fa").write_text(">a\nAC\n>b\nGC\n")
    ebm.rochdale().to_excel("table.xlsx", index=False)
    for command in ["demo", "contacts family.fa", "fit table.xlsx --counts count --report report.html"]:
        subprocess.run(
            [Path(sys.executable).with_name("ebmjax"), *command.split()], check=True, stdout=subprocess.DEVNULL
        )
