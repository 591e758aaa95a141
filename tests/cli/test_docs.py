"""The command's pages, held against the command."""

import argparse
import re
import shlex
from pathlib import Path

from airflow_llm_batch.cli.arguments import build_parser
from tests.support.machine import ROOT


def options(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for name, sub in action.choices.items() if name != "simulator" for flag in options(sub))
        else:
            yield from action.option_strings


def test_the_manual_names_every_option_and_no_other():
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", (ROOT / "docs" / "cli.md").read_text()))
    assert named == set(options(build_parser())) - {"-h", "--help", "--version"}


def test_the_first_run_on_aws_works_as_written(command, simulator):
    page = (ROOT / "docs" / "first-aws-run.md").read_text()
    Path("reviews.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    Path("reviews.csv").write_text("text\n" + "".join(f"review {number}\n" for number in range(300)))
    simulator.answer, simulator.job_polls = lambda question: "positive", 0
    iam = simulator.client("iam")

    for words in map(shlex.split, re.findall(r"^\$ (.*)", page, re.MULTILINE)):
        match [Path(word[7:]).read_text() if word.startswith("file://") else word for word in words]:
            case ["aws", "s3", "mb", uri, "--region", region]:
                simulator.create_bucket(uri.removeprefix("s3://"), region=region)
            case ["aws", "iam", "create-role", "--role-name", role, "--assume-role-policy-document", trust]:
                iam.create_role(RoleName=role, AssumeRolePolicyDocument=trust)
            case ["aws", "iam", "put-role-policy", "--role-name", role, "--policy-name", name, "--policy-document", it]:
                iam.put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=it)
            case _:
                assert words[0] == "llm-batch"
                command(*words[1:])
    assert Path("results.csv").read_text().count(",positive,ok,") == 200

    for line in re.findall(r"`llm-batch ([^`]*reviews\.py)`", page):
        command(*line.split())
    assert (len(simulator.bill.in_jobs), simulator.bill.repeats()) == (300, {})
