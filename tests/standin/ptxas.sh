#!/bin/sh
# The real ptxas, which also files the PTX under its cubin's hash: the simulator cannot run machine code.
"$STANDIN_PTXAS" "$@" || exit
for argument; do
    case $argument in
        *.ptx) ptx=$argument ;;
        *.cubin) cubin=$argument ;;
    esac
done
[ -z "$cubin" ] || cp "$ptx" "$STANDIN_SOURCES/$(sha256sum <"$cubin" | cut -c1-64)"
