import subprocess

from hypothesis import example, given, strategies

from hpckit.script import quoting

awkward = strategies.text(strategies.sampled_from("ab $`'\"\\!#%*?~{}[]()<>|&;=\n\r\t\x1b\x7fé漢\u00a0"), max_size=12)


def words_in_bash(line):
    script = f"lr='a *'; show() {{ printf '%s\\0' \"$@\"; }}; {line}"
    assert "\r" not in script
    return subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


@given(strategies.lists(awkward, min_size=1, max_size=30))
@example(["", "$HOME", "${HOME}", "$lr", "~", "{a,b}", "\\"])
def test_an_argv_reaches_the_program_as_typed(argv):
    assert words_in_bash(quoting.command_line(["show", *argv], {"lr"})) == argv


def test_a_declared_var_stays_one_word():
    assert words_in_bash(quoting.command_line(["show", "--lr=${lr}`x`"], {"lr"})) == ["--lr=a *`x`"]


def test_env_values_expand_names_and_nothing_else():
    value = quoting.expanding("$lr-${lr}x $(id) `id` ${lr:-y} $1 $$ ~ \\")
    assert words_in_bash(f"show {value}") == ["a *-a *x $(id) `id` ${lr:-y} $1 $$ ~ \\"]
