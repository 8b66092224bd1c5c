#!/bin/sh
set -e
sleep "$PT_seconds"
printf '{"slept": %s}\n' "$PT_seconds"
