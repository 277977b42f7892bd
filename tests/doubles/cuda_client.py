"""Raw ctypes access to the CUDA double, for the tests of the double itself."""

import ctypes
import functools
import re
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from tests.doubles.build import cuda_double, libdevice

TRIPLE = "nvptx64-nvidia-cuda"


class Driver:
    """A private instance of the double, with its own configuration, counts and faults.

    It is a copy under another soname, so nothing else in the process that asks for libcuda.so.1 can get it.
    `driver.cuX(...)` returns the status; `driver.ok("cuX", ...)` asserts that it is 0. Integers go as
    64 bits, and arrays as their address.
    """

    def __init__(self, folder: Path):
        path = folder / "private.so.1"
        path.write_bytes(
            (cuda_double() / "libcuda.so.1").read_bytes().replace(b"libcuda.so.1", b"private.so.1")
        )
        self.library = ctypes.CDLL(str(path))
        self.log = ctypes.create_string_buffer(400)

    def __getattr__(self, name):
        function = getattr(self.library, name)
        return lambda *args: function(*map(_to_c, args))

    def ok(self, name, *args):
        status = getattr(self, name)(*args)
        assert status == 0, f"{name} gave {status}"

    def get(self, name, *args):
        """The non-negative number that the function stores through its first argument."""
        result = c_uint64()
        self.ok(name, byref(result), *args)
        return result.value

    def start(self, device=0):
        self.ok("cuInit", 0)
        self.ok("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", device))
        return self

    def upload(self, array):
        address = self.get("cuMemAlloc_v2", array.nbytes)
        self.ok("cuMemcpyHtoD_v2", address, array, array.nbytes)
        return address

    def download(self, address, count, dtype=np.uint8):
        array = np.empty(count, dtype)
        self.ok("cuMemcpyDtoH_v2", array, address, array.nbytes)
        return array

    def try_loading(self, ptx):
        """The status and the module. The error log goes to `self.log`."""
        module = c_uint64()
        options = (ctypes.c_int * 2)(5, 6)
        values = (c_void_p * 2)(ctypes.addressof(self.log), len(self.log))
        return self.cuModuleLoadDataEx(byref(module), ptx.encode(), 2, options, values), module.value

    def load(self, ptx, name="k"):
        status, module = self.try_loading(ptx)
        assert status == 0, self.log.value.decode()
        return self.get("cuModuleGetFunction", module, name.encode())

    def launch(self, function, *args, blocks=1, threads=1, shared=0, stream=0):
        values = [c_uint64(arg) for arg in args]
        pointers = (c_void_p * len(args))(*map(ctypes.addressof, values))
        return self.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers, None)

    def launch_packed(self, function, buffer):
        nbytes = c_size_t(buffer.nbytes)
        extra = (c_void_p * 5)(1, buffer.ctypes.data, 2, ctypes.addressof(nbytes), 0)
        return self.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, None, extra)

    def run(self, ptx, *arrays, **geometry):
        """Runs the kernel `k` on copies of the arrays, and copies them back if the status it returns is 0."""
        addresses = [self.upload(array) for array in arrays]
        assert self.launch(self.load(ptx), *addresses, **geometry) == 0
        if status := self.cuCtxSynchronize():
            return status
        for array, address in zip(arrays, addresses, strict=True):
            self.ok("cuMemcpyDtoH_v2", array, address, array.nbytes)
            self.ok("cuMemFree_v2", address)
        return 0


def _to_c(arg):
    if isinstance(arg, np.ndarray):
        return c_void_p(arg.ctypes.data)
    return c_uint64(arg) if isinstance(arg, int) else arg


class Copy2D(ctypes.Structure):
    _fields_ = (
        *(
            (side + field, ctypes.c_int if field == "MemoryType" else c_uint64)
            for side in ("src", "dst")
            for field in ("XInBytes", "Y", "MemoryType", "Host", "Device", "Array", "Pitch")
        ),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


@functools.cache
def _target_machine(triple, cpu=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)


def compile_to_ptx(ir, cpu="sm_90"):
    """Links libdevice if the IR calls it, and optimises."""
    machine = _target_machine(TRIPLE, cpu)
    module = llvm.parse_assembly(
        f'target triple = "{TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n{ir}'
    )
    if "@__nv_" in ir:
        library = llvm.parse_bitcode(libdevice().read_bytes())
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in module.functions:
            if function.name != "k" and not function.is_declaration:
                function.linkage = "internal"
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


def run_on_host(ir, *arrays):
    """Calls the IR's `host` function with the arrays' addresses."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(ir), machine) as engine:
        engine.finalize_object()
        ctypes.CFUNCTYPE(None)(engine.get_function_address("host"))(*map(_to_c, arrays))


def elementwise(type_, expressions, count):
    """IR for `k` and for `host`, which put expression j of x[i] and y[i] in out[j, i].

    An expression is steps joined by `;`. In them T is the type, and % the previous step's value.
    """
    lines, declarations = [], set()
    for j, expression in enumerate(expressions):
        for n, step in enumerate(re.sub(r"\bT\b", type_, expression).split(";")):
            lines.append(f"%v{j}.{n} = " + re.sub(r"%(?!\w)", f"%v{j}.{n - 1}", step))
            if call := re.match(r"\s*call (.*\))", step):
                declarations.add("declare " + re.sub(r" [^ ,()]+(?=[,)])", "", call[1]))
        lines.append(f"%to{j} = getelementptr [{count} x {type_}], ptr %out, i32 {j}, i32 %i")
        lines.append(f"store {type_} %v{j}.{n}, ptr %to{j}")
    element = "\n".join([
        *declarations,
        "define internal void @element(ptr %xs, ptr %ys, ptr %out, i32 %i) {",
        *(f"%p{v} = getelementptr {type_}, ptr %{v}s, i32 %i\n%{v} = load {type_}, ptr %p{v}" for v in "xy"),
        *lines,
        "ret void }",
    ])  # fmt: skip
    call = "call void @element(ptr %xs, ptr %ys, ptr %out, i32 %i)"
    device = f"""declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
        define ptx_kernel void @k(ptr %xs, ptr %ys, ptr %out) {{
            %i = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
            {call}
            ret void }}"""
    host = f"""define void @host(ptr %xs, ptr %ys, ptr %out) {{
        entry: br label %loop
        loop: %i = phi i32 [0, %entry], [%next, %loop]
            {call}
            %next = add i32 %i, 1
            %more = icmp ult i32 %next, {count}
            br i1 %more, label %loop, label %end
        end: ret void }}"""
    return f"{element}\n{device}", f"{element}\n{host}"
