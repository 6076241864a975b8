"""Installs one package with py-rattler, in a process of its own: python -m ... CHANNEL NAME PREFIX"""

import asyncio
import os
import sys

import rattler


async def install(channel: str, name: str, prefix: str) -> None:
    records = await rattler.solve([channel], [name], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(str(error))
    os._exit(0)  # rattler's threads sometimes crash Python as it shuts down, which would look like a failed install
