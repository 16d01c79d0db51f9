"""What a cubin tells the driver about its kernels' parameters."""

import struct

_PREFIX = ".nv.info."  # and a kernel's name
_SIZED, _PARAMETER = 4, 0x17  # the format EIFMT_SVAL, and EIATTR_KPARAM_INFO


def _sections(cubin):
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count, of_names = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + step * i) for i in range(count)]
    names = cubin[headers[of_names][1] :]
    return {names[at : names.index(0, at)].decode(): cubin[start : start + n] for at, start, n in headers}


def _sizes(records):
    sizes, at = {}, 0
    while at < len(records):
        form, attribute, length = struct.unpack_from("<BBH", records, at)
        if attribute == _PARAMETER:
            ordinal, flags = struct.unpack_from("<8xH2xI", records, at)
            sizes[ordinal] = flags >> 18
        at += 4 + length * (form == _SIZED)
    return [sizes[ordinal] for ordinal in range(len(sizes))]


def parameter_sizes(cubin):
    """By kernel, the bytes that the driver reads for each argument."""
    found = {name: _sizes(data) for name, data in _sections(cubin).items() if name.startswith(_PREFIX)}
    # Functions that were not inlined have such a section too, without parameters.
    return {name.removeprefix(_PREFIX): sizes for name, sizes in found.items() if sizes}
