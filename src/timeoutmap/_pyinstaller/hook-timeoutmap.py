"""What a frozen program needs, but PyInstaller can't find by following imports."""

from PyInstaller.utils.hooks import collect_data_files

# The Lua scripts for Redis, and the status page's templates and static files.
datas = collect_data_files("timeoutmap")

# `zoneinfo` imports this by name on a system that has no time zone database of its own.
hiddenimports = ["tzdata"]
