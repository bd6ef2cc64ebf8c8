"""The entry point of every compiled function, in CPython's fast calling convention.

It is driven by tables, so that compiling a function spends no time on it. Its `self` is a tuple:
the address of a list of the variants' tables, which ends in 0, what to call when none applies, and
what keeps the tables alive.
"""

from __future__ import annotations

from qiln.ir import Action
from qiln.native import abi
from qiln.native.abi import STRICT_BITS, Array, Boxing, GuardStep, PyObject, Variant, Word, state
from qiln.native.language import NULL, address, c, int32, new, stack
from qiln.native.runtime.boxes import close_boxes
from qiln.native.runtime.boxing import box, equal, may_overlap, unbox
from qiln.native.runtime.buffers import copy_elements, strides_of, unshare
from qiln.native.runtime.contexts import Context, close_context, open_context, release
from qiln.native.runtime.stopping import is_main, unwatch, watch

NO_MATCH = 1
"""No object has this address."""
STACK_WORDS = 512


def enter(own: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    # Two context variables say whether jit is off, and whether NumPy's error state is strict.
    plain, capsule = 0, 0
    if int32(c.PyContextVar_Get(state.plain_python, 0, address(plain))):
        return 0
    c.Py_DecRef(plain)
    if int32(c.PyContextVar_Get(state.errstate, 0, address(capsule))):
        return 0
    strict = capsule != state.lenient_errstate and is_strict(capsule)
    c.Py_DecRef(capsule)
    if not state.threads and not count_threads():
        return 0
    if plain == c._Py_FalseStruct:
        tables = c.PyLong_AsVoidPtr(c.PyTuple_GetItem(own, 0))
        while tables[0]:
            table: Variant = tables[0]
            if table.strict == strict:
                result = attempt(table, arguments, count, keywords)
                if result != NO_MATCH:
                    return result
            tables += 8
    return c.PyObject_Vectorcall(c.PyTuple_GetItem(own, 1), arguments, count, keywords)


def is_strict(capsule: Word) -> Word:
    """NumPy never changes an error state, so a lenient one is remembered for the next call."""
    if abi.CInt(c.PyCapsule_GetPointer(capsule, c.PyCapsule_GetName(capsule))).value & STRICT_BITS:
        return 1
    c.Py_IncRef(capsule)
    earlier, state.lenient_errstate = state.lenient_errstate, capsule
    c.Py_DecRef(earlier)
    return 0


def count_threads() -> Word:
    """A forked child counts its cores at its first call. Gives 0 if that raises."""
    number = c.PyObject_CallNoArgs(state.count_cores)
    if number:
        state.threads = c.PyLong_AsLongLong(number)
        c.Py_DecRef(number)
    return number


def attempt(table: Variant, arguments: Word, count: Word, keywords: Word) -> Word:
    """Run the variant if its guards hold. Gives the result, 0 for an exception, or `NO_MATCH`."""
    if count != table.positional:
        return NO_MATCH
    if keywords and c.PyTuple_Size(keywords):
        if equal(keywords, table.keywords) != 1:
            return NO_MATCH
    elif c.PyTuple_Size(table.keywords):
        return NO_MATCH

    # One block has the object of each step, then the inputs' records, and then the outputs'.
    size = table.step_count + table.input_words + table.output_words
    objects = stack(size) if size < STACK_WORDS else c.malloc(8 * size)
    if not objects:
        return c.PyErr_NoMemory()
    inputs = objects + 8 * table.step_count
    done, holds = 0, 1
    while done < table.step_count and holds == 1:
        objects[done] = 0
        holds = take_step(table.steps[done], done, objects, arguments, inputs)
        done += 1
    if holds == 1:
        holds = are_disjoint(table, objects, inputs)
    result = 0 if holds < 0 else NO_MATCH
    if holds == 1:
        result = run(table, objects, inputs, inputs + 8 * table.input_words)
    for k in range(done):
        if table.steps[k].owns:
            c.Py_DecRef(objects[k])
    if size >= STACK_WORDS:
        c.free(objects)
    return result


def clear_error() -> Word:
    """Drop an ordinary exception that a guard met, and say so. The trace will meet it again."""
    if not int32(c.PyErr_ExceptionMatches(c.PyExc_Exception[0])):
        return 0
    c.PyErr_Clear()
    return 1


def take_step(step: GuardStep, number: Word, objects: Word, arguments: Word, inputs: Word) -> Word:
    """1 to go on, 0 if the variant does not apply, or -1 with an exception set."""
    action, operand, source = step.action, step.operand, objects[step.source]
    if action == Action.PASS:
        return unbox(source, operand, inputs)
    if action == Action.IS or action == Action.SAME_AS:
        return source == (operand if action == Action.IS else objects[operand])
    if action == Action.OTHER_THAN:
        return source != objects[operand]
    if action == Action.HAS_TYPE:
        return PyObject(source).type == operand
    if action == Action.EQUALS or action == Action.HAS_LENGTH:
        outcome = equal(source, operand) if action == Action.EQUALS else c.PyObject_Size(source)
        if outcome < 0:
            return clear_error() - 1
        return outcome if action == Action.EQUALS else outcome == operand

    # The other actions fetch an object. One that cannot be had is `MISSING`.
    if action == Action.ARGUMENT or action == Action.CONSTANT:
        objects[number] = arguments[operand] if action == Action.ARGUMENT else operand
        return 1
    if step.reads_code and PyObject(source).type == c.PyFunction_Type:
        found = c.PyFunction_GetCode(source)
        c.Py_IncRef(found)
    elif action == Action.ATTRIBUTE:
        found = c.PyObject_GetAttr(source, operand)
    elif action == Action.ITEM:
        found = c.PyObject_GetItem(source, operand)
    elif action == Action.CALL:
        found = c.PyObject_CallOneArg(operand, source)
    else:
        found = global_of(step)
        if not found:
            return -1
        if step.expected:
            objects[number] = step.expected
            return found == step.expected
        c.Py_IncRef(found)
    if not found:
        if not clear_error():
            return -1
        found = state.missing
        c.Py_IncRef(found)
    objects[number] = found
    return 1


def global_of(step: GuardStep) -> Word:
    """A borrowed reference, or 0 with an exception set."""
    found = c.PyDict_GetItemWithError(step.first_dict, step.operand)
    if not found and not c.PyErr_Occurred():
        found = c.PyDict_GetItemWithError(step.second_dict, step.operand)
    return found if found or c.PyErr_Occurred() else state.missing


def are_disjoint(table: Variant, objects: Word, inputs: Word) -> Word:
    """Whether no written array shares memory with another parameter. -1 with an exception set."""
    pair: abi.Pointer[abi.NdArray] = stack(2)
    for i in range(table.input_count):
        spec = table.inputs[i]
        for j in range(table.input_count if spec.partner else 0):
            other = table.inputs[j]
            if i == j or other.form != abi.Form.ARRAY:
                continue
            pair[0], pair[1] = objects[spec.origin], objects[other.origin]
            mine, theirs = Array(inputs + spec.slot), Array(inputs + other.slot)
            # The native copy of a byte-swapped array does not show what that array overlaps.
            is_copy = pair[0].data != mine.data or pair[1].data != theirs.data
            if is_copy or may_overlap(mine, theirs):
                verdict = c.PyObject_Vectorcall(table.overlap, pair, 2, 0)
                c.Py_DecRef(verdict)
                if verdict != c._Py_FalseStruct:
                    return 0 if verdict else -1
    return 1


def run(table: Variant, objects: Word, inputs: Word, outputs: Word) -> Word:
    context = new(Context)
    open_context(context)
    longest = 0
    for k in range(table.input_count):
        spec = table.inputs[k]
        for axis in range(spec.rank):
            longest = max(longest, Array(inputs + spec.slot).shape[axis])
        header: abi.Header = context
        if spec.partner:
            # One reference lets the program write in place, and no block keeps it from freeing.
            header = new(abi.Header)
            header.references, header.block = 1, 0
        Array(inputs + spec.slot).buffer = header
    for k in range(table.output_count):
        spec = table.outputs[k]
        record = Array(outputs + spec.slot)
        record.buffer, record.data = context, record.shape
        record.rank, record.itemsize = spec.rank, spec.itemsize

    # Only the main thread runs signal handlers, so only its long calls need the ticker.
    is_watched = table.runs_long and is_main()
    if is_watched:
        watch()
    thread = c.PyEval_SaveThread() if table.runs_long and longest >= table.brief_size else 0
    failure = table.main(context, inputs, outputs)
    if thread:
        c.PyEval_RestoreThread(thread)
    if is_watched and unwatch():
        failure = abi.PYTHON_ERROR
    results, is_alone = 0, table.boxing == Boxing.SINGLE and table.output_count == 1
    if not failure and is_alone:
        results = box(context, table.outputs[0], Array(outputs + table.outputs[0].slot))
    elif not failure:
        results = collect(table, context, inputs, outputs)
    close_context(context, results)
    if context.boxes:
        close_boxes(context, results)
    if failure:
        return 0 if failure == abi.PYTHON_ERROR else fail(table, failure, outputs)
    return finish(table, results, objects) if results and not is_alone else results


def fail(table: Variant, failure: Word, values: Word) -> Word:
    """Set the exception of the check with this number."""
    pair = stack(2)
    pair[0] = c.PyLong_FromLongLong(failure)
    pair[1] = c.PyBytes_FromStringAndSize(values, 8 * table.output_words)
    error: PyObject = c.PyObject_Vectorcall(table.fail, pair, 2, 0) if pair[0] and pair[1] else NULL
    if error:
        c.PyErr_SetObject(error.type, error)
    c.Py_DecRef(error)
    c.Py_DecRef(pair[0])
    c.Py_DecRef(pair[1])
    return 0


def collect(table: Variant, context: Context, inputs: Word, outputs: Word) -> Word:
    """The results as a tuple. The written arguments then take their final values.

    A value may live in the memory of any written argument, so all are copied out first.
    """
    count = 0
    for k in range(table.output_count):
        count += not table.outputs[k].partner
    results = c.PyTuple_New(count + table.passed_count)
    for k in range(table.output_count if results else 0):
        spec = table.outputs[k]
        record, value = Array(outputs + spec.slot), 1
        if not spec.partner:
            value = box(context, spec, record)
            c.PyTuple_SetItem(results, k, value)
        elif record.data != Array(inputs + spec.partner.slot).data and not record.buffer.block:
            value = 1 if unshare(context, record) else c.PyErr_NoMemory()
        if not value:
            c.Py_DecRef(results)
            return 0
    for k in range(table.output_count - count if results else 0):
        spec = table.outputs[count + k]
        record, argument = Array(outputs + spec.slot), Array(inputs + spec.partner.slot)
        if record.data != argument.data:
            copy_elements(argument.data, strides_of(argument), record, 0)
        release(context, record.buffer)
    return results


def finish(table: Variant, results: Word, objects: Word) -> Word:
    """Make the result of the call. It consumes the reference to the tuple."""
    if table.boxing == Boxing.TUPLE:
        return results
    if table.boxing == Boxing.PYTHON:
        count = c.PyTuple_Size(results) - table.passed_count
        for k in range(table.passed_count):
            c.Py_IncRef(objects[table.passed[k]])
            c.PyTuple_SetItem(results, count + k, objects[table.passed[k]])
        result = c.PyObject_CallOneArg(table.finish, results)
    else:
        result = c.PyTuple_GetItem(results, 0) if table.boxing else c._Py_NoneStruct
        c.Py_IncRef(result)
    c.Py_DecRef(results)
    return result
