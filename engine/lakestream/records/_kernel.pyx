# cython: boundscheck=False, wraparound=False, auto_pickle=False, binding=False
"""Parses the records inside a v2 batch into columns, and back. Python handles batch headers.
It also hashes the cells of a column, and joins checksums.

Invariants:
- Input is read only through `Input` and `Column`, which check each length against its buffer.
- Output is sized by one pass and written by a second, which checks its room again: the GIL is
  released, so another thread could change a mutable buffer in between.
- One parser serves validation and decoding, so what was accepted can be decoded.

A binary column is three buffers: a `present` byte for each row, rows + 1 int32 offsets, the data.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum Fault:
    NONE, MALFORMED, TRAILING, OFFSET, TIMESTAMP, NULL_KEY, NULL_NAME, NAME_ENCODING

FAULTS = (
    "",
    "is cut short or its lengths disagree",
    "is followed by bytes that belong to no record",
    "has an offset out of sequence",
    "has a negative timestamp other than -1",
    "has no key, which a compacted log requires",
    "has a header without a name",
    "has a header name that is not UTF-8",
)


cdef class View:
    """Keeps a buffer pinned while C code points into it."""

    cdef Py_buffer buffer
    cdef const uint8_t* data
    cdef int64_t size

    def __cinit__(self, source):
        PyObject_GetBuffer(source, &self.buffer, PyBUF_SIMPLE)
        self.data = <const uint8_t*>self.buffer.buf
        self.size = self.buffer.len

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)


cpdef bytearray uninitialized(Py_ssize_t size):
    """A buffer whose pages cost no memory until they are written."""
    if size < 0:
        raise ValueError("negative size")
    return PyByteArray_FromStringAndSize(NULL, size)


# Reading

cdef struct Input:
    const uint8_t* at
    const uint8_t* end

cdef struct Span:
    const uint8_t* data
    int64_t size  # -1 is null

cdef struct Binary:
    # Counts what is added, and stores it too once `data` is set.
    int64_t rows, size, row_room, room
    uint8_t* present
    int32_t* offsets
    uint8_t* data

cdef struct Sink:
    int64_t* offsets
    int64_t* timestamps
    int32_t* header_offsets
    Binary keys, values, names, header_values
    int64_t max_timestamp, largest

cdef struct Batch:
    int64_t count, base_offset, base_timestamp
    bint consecutive, require_keys


cdef inline bint read_varint(Input* source, int bits, int64_t* result) noexcept nogil:
    cdef uint64_t value = 0, byte
    cdef int shift = 0
    while shift < bits and source.at < source.end:
        byte = source.at[0]
        source.at += 1
        if bits - shift < 7 and byte >> (bits - shift):
            return False
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            result[0] = <int64_t>(value >> 1) ^ -<int64_t>(value & 1)
            return True
        shift += 7
    return False


cdef inline bint read_span(Input* source, Span* span) noexcept nogil:
    if not read_varint(source, 32, &span.size):
        return False
    if span.size < -1 or span.size > source.end - source.at:
        return False
    span.data = source.at
    if span.size > 0:
        source.at += span.size
    return True


cdef bint is_utf8(Span text) noexcept nogil:
    cdef int64_t i = 0
    cdef uint32_t point, least
    cdef int more
    while i < text.size:
        point = text.data[i]
        i += 1
        if point < 0x80:
            continue
        if point & 0xE0 == 0xC0:
            more, least, point = 1, 0x80, point & 0x1F
        elif point & 0xF0 == 0xE0:
            more, least, point = 2, 0x800, point & 0x0F
        elif point & 0xF8 == 0xF0:
            more, least, point = 3, 0x10000, point & 0x07
        else:
            return False
        while more:
            if i == text.size or text.data[i] & 0xC0 != 0x80:
                return False
            point = point << 6 | text.data[i] & 0x3F
            i += 1
            more -= 1
        if point < least or point > 0x10FFFF or 0xD800 <= point <= 0xDFFF:
            return False
    return True


cdef inline bint add(Binary* column, Span span) noexcept nogil:
    cdef int64_t size = span.size if span.size > 0 else 0
    if column.data != NULL:
        if column.rows >= column.row_room or size > column.room - column.size:
            return False
        memcpy(column.data + column.size, span.data, size)
        column.present[column.rows] = span.size >= 0
        column.offsets[column.rows + 1] = <int32_t>(column.size + size)
    column.rows += 1
    column.size += size
    return True


cdef inline Fault read_record(Input* source, Batch* batch, int64_t index, Sink* sink) noexcept nogil:
    cdef Span whole, key, value, name
    cdef Input record
    cdef int64_t timestamp, delta, headers, row = sink.keys.rows
    if not read_span(source, &whole) or whole.size < 1:
        return MALFORMED
    record.at = whole.data + 1  # The attributes byte is unused.
    record.end = whole.data + whole.size
    if not (
        read_varint(&record, 64, &timestamp)
        and read_varint(&record, 32, &delta)
        and read_span(&record, &key)
        and read_span(&record, &value)
        and read_varint(&record, 32, &headers)
        and headers >= 0
        and add(&sink.keys, key)
        and add(&sink.values, value)
    ):
        return MALFORMED
    if delta < index or (batch.consecutive and delta != index):
        return OFFSET
    # Wraps around, as it does in the Java client.
    timestamp = <int64_t>(<uint64_t>batch.base_timestamp + <uint64_t>timestamp)
    if timestamp < -1:
        return TIMESTAMP
    if batch.require_keys and key.size < 0:
        return NULL_KEY
    while headers:
        headers -= 1
        if not (read_span(&record, &name) and read_span(&record, &value)):
            return MALFORMED
        if name.size < 0:
            return NULL_NAME
        if not is_utf8(name):
            return NAME_ENCODING
        if not (add(&sink.names, name) and add(&sink.header_values, value)):
            return MALFORMED
    if record.at != record.end:
        return MALFORMED
    if timestamp > sink.max_timestamp:
        sink.max_timestamp = timestamp
    if whole.size > sink.largest:
        sink.largest = whole.size
    if sink.offsets != NULL:  # `add` has checked that the row exists.
        sink.offsets[row] = <int64_t>(<uint64_t>batch.base_offset + <uint64_t>delta)
        sink.timestamps[row] = timestamp
        sink.header_offsets[row + 1] = <int32_t>sink.names.rows
    return NONE


cdef Fault read_records(Input source, Batch* batch, Sink* sink, int64_t* index) noexcept nogil:
    cdef Fault fault
    cdef int64_t i
    for i in range(batch.count):
        index[0] = i
        fault = read_record(&source, batch, i, sink)
        if fault != NONE:
            return fault
    return NONE if source.at == source.end else TRAILING


cdef int read_batch(View body, Batch* batch, Sink* sink) except -1:
    cdef Input source = Input(body.data, body.data + body.size)
    cdef int64_t index = 0
    cdef Fault fault
    # Winning the GIL back can take longer than reading a small batch does.
    if body.size < 65536:
        fault = read_records(source, batch, sink, &index)
    else:
        with nogil:
            fault = read_records(source, batch, sink, &index)
    if fault != NONE:
        raise ValueError(f"record {index} {FAULTS[<int>fault]}")
    return 0


def check(body, int64_t count, int64_t base_timestamp, bint require_keys):
    """Validates produced records. Returns the max timestamp, header count and largest size."""
    cdef Batch batch = Batch(count, 0, base_timestamp, True, require_keys)
    cdef Sink sink
    memset(&sink, 0, sizeof(sink))
    sink.max_timestamp = -1
    read_batch(View(body), &batch, &sink)
    return sink.max_timestamp, sink.names.rows, sink.largest


cdef tuple allocate(Binary* column):
    """Allocates the buffers that the sizing pass measured, and resets the column for writing."""
    if column.size > INT32_MAX or column.rows >= INT32_MAX:
        raise ValueError("the records hold more than 2 GiB")
    present = uninitialized(column.rows)
    offsets = uninitialized(4 * (column.rows + 1))
    data = uninitialized(column.size)
    column.row_room, column.room = column.rows, column.size
    column.rows = column.size = 0
    column.present = <uint8_t*>PyByteArray_AS_STRING(present)
    column.offsets = <int32_t*>PyByteArray_AS_STRING(offsets)
    column.data = <uint8_t*>PyByteArray_AS_STRING(data)
    column.offsets[0] = 0
    return present, offsets, data


cdef int read_batches(list batches, Sink* sink) except -1:
    cdef Batch batch = Batch(0, 0, 0, False, False)
    for body, batch.count, batch.base_offset, batch.base_timestamp in batches:
        read_batch(View(body), &batch, sink)
    return 0


def decode(list batches):
    """Returns the columns of batches given as (body, count, base offset, base timestamp)."""
    cdef Sink sink
    memset(&sink, 0, sizeof(sink))
    read_batches(batches, &sink)
    keys, values = allocate(&sink.keys), allocate(&sink.values)
    names, header_values = allocate(&sink.names), allocate(&sink.header_values)
    offsets = uninitialized(8 * sink.keys.row_room)
    timestamps = uninitialized(8 * sink.keys.row_room)
    header_offsets = uninitialized(4 * (sink.keys.row_room + 1))
    sink.offsets = <int64_t*>PyByteArray_AS_STRING(offsets)
    sink.timestamps = <int64_t*>PyByteArray_AS_STRING(timestamps)
    sink.header_offsets = <int32_t*>PyByteArray_AS_STRING(header_offsets)
    sink.header_offsets[0] = 0
    read_batches(batches, &sink)
    return offsets, timestamps, keys, values, header_offsets, names, header_values


# Writing

cdef struct Column:
    int64_t rows, size
    const uint8_t* present
    const int32_t* offsets
    const uint8_t* data

cdef struct Output:
    # Counts what is written, and stores as much of it as there is room for.
    uint8_t* data
    int64_t size, room


cdef inline void write_varint(Output* out, int64_t number) noexcept nogil:
    cdef uint64_t value = (<uint64_t>number << 1) ^ <uint64_t>(number >> 63)
    while True:
        if out.size < out.room:
            out.data[out.size] = <uint8_t>(value if value < 0x80 else value | 0x80)
        out.size += 1
        if value < 0x80:
            return
        value >>= 7


cdef bint write_cell(Output* out, Column* column, int64_t row) noexcept nogil:
    if not 0 <= row < column.rows:
        return False
    if not column.present[row]:
        write_varint(out, -1)
        return True
    cdef int64_t start = column.offsets[row], end = column.offsets[row + 1]
    if not 0 <= start <= end <= column.size:
        return False
    write_varint(out, end - start)
    if 0 < end - start <= out.room - out.size:
        memcpy(out.data + out.size, column.data + start, end - start)
    out.size += end - start
    return True


cdef class Encoder:
    """Writes rows of columns, in the layout that `decode` returns, as a batch's records."""

    cdef list views
    cdef int64_t rows
    cdef const int64_t* offsets
    cdef const int64_t* timestamps
    cdef const int32_t* header_offsets
    cdef Column keys, values, names, header_values

    def __cinit__(self, offsets, timestamps, keys, values, header_offsets, names, header_values):
        self.views = []
        self.rows = View(offsets).size // 8
        self.offsets = <const int64_t*>self.pin(offsets, self.rows, 8)
        self.timestamps = <const int64_t*>self.pin(timestamps, self.rows, 8)
        self.header_offsets = <const int32_t*>self.pin(header_offsets, self.rows + 1, 4)
        self.keys, self.values = self.column(keys), self.column(values)
        self.names, self.header_values = self.column(names), self.column(header_values)

    cdef const uint8_t* pin(self, source, int64_t count, int width) except? NULL:
        cdef View view = View(source)
        if view.size < count * width or (count and <size_t>view.data % width):
            raise ValueError("a column's buffer is too short or misaligned")
        self.views.append(view)
        return view.data

    cdef Column column(self, buffers) except *:
        present, offsets, data = buffers
        cdef Column column
        column.rows, column.size = View(present).size, View(data).size
        column.present = self.pin(present, column.rows, 1)
        column.offsets = <const int32_t*>self.pin(offsets, column.rows + 1, 4)
        column.data = self.pin(data, column.size, 1)
        return column

    cdef bint write_fields(self, Output* out, int64_t row, int64_t first) noexcept nogil:
        cdef int64_t header, start = self.header_offsets[row], end = self.header_offsets[row + 1]
        write_varint(out, 0)  # The attributes byte.
        write_varint(out, <uint64_t>self.timestamps[row] - <uint64_t>self.timestamps[first])
        write_varint(out, <uint64_t>self.offsets[row] - <uint64_t>self.offsets[first])
        if not (write_cell(out, &self.keys, row) and write_cell(out, &self.values, row)):
            return False
        write_varint(out, end - start)
        for header in range(start, end):
            if not (
                write_cell(out, &self.names, header)
                and write_cell(out, &self.header_values, header)
            ):
                return False
        return start <= end

    cdef int64_t write_rows(self, Output* out, int64_t first, int64_t end, int64_t limit) noexcept nogil:
        """Returns the first row that was left out, or -1 if the columns contradict themselves."""
        cdef Output fields
        cdef int64_t row, before
        for row in range(first, end):
            if row > first and self.offsets[row] <= self.offsets[row - 1]:
                return -1
            if <uint64_t>self.offsets[row] - <uint64_t>self.offsets[first] > INT32_MAX:
                return row
            fields = Output(NULL, 0, 0)
            if not self.write_fields(&fields, row, first):
                return -1
            before = out.size
            write_varint(out, fields.size)
            if row > first and out.size + fields.size > limit:
                out.size = before
                return row
            if out.data == NULL:
                out.size += fields.size
            elif not self.write_fields(out, row, first):
                return -1
        return end

    def encode(self, int64_t first, int64_t end, int64_t max_bytes):
        """Encodes the rows from `first` that fit, at least one. Returns them and the next row."""
        if not 0 <= first < end <= self.rows:
            raise ValueError("rows out of range")
        cdef Output out = Output(NULL, 0, 0)
        cdef int64_t written
        end = self.write_rows(&out, first, end, max_bytes)
        if end < 0:
            raise ValueError("offsets must ascend, and each column must hold every row")
        body = uninitialized(out.size)
        out = Output(<uint8_t*>PyByteArray_AS_STRING(body), 0, out.size)
        if out.room < 65536:
            written = self.write_rows(&out, first, end, max_bytes)
        else:
            with nogil:
                written = self.write_rows(&out, first, end, max_bytes)
        if written != end or out.size != out.room:
            raise ValueError("the columns changed while they were encoded")
        return body, end


# Hashing

cdef inline uint64_t rotated(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline uint64_t little_endian(const uint8_t* data, int64_t size) noexcept nogil:
    cdef uint64_t word = 0
    cdef int64_t i
    for i in range(size):
        word |= <uint64_t>data[i] << 8 * i
    return word


cdef inline void sip_rounds(uint64_t* v, int count) noexcept nogil:
    cdef int _
    for _ in range(count):
        v[0] += v[1]
        v[2] += v[3]
        v[1] = rotated(v[1], 13) ^ v[0]
        v[3] = rotated(v[3], 16) ^ v[2]
        v[0] = rotated(v[0], 32) + v[3]
        v[2] += v[1]
        v[1] = rotated(v[1], 17) ^ v[2]
        v[3] = rotated(v[3], 21) ^ v[0]
        v[2] = rotated(v[2], 32)


cdef inline void sip_absorb(uint64_t* v, uint64_t word) noexcept nogil:
    v[3] ^= word
    sip_rounds(v, 2)
    v[0] ^= word


cdef void sip_hash(uint64_t k0, uint64_t k1, Span text, uint64_t* out) noexcept nogil:
    cdef uint64_t v[4]
    cdef int64_t at = 0
    v[0] = k0 ^ 0x736F6D6570736575ULL
    v[1] = k1 ^ 0x646F72616E646F6DULL ^ 0xEE
    v[2] = k0 ^ 0x6C7967656E657261ULL
    v[3] = k1 ^ 0x7465646279746573ULL
    while text.size - at >= 8:
        sip_absorb(v, little_endian(text.data + at, 8))
        at += 8
    sip_absorb(v, little_endian(text.data + at, text.size - at) | <uint64_t>text.size << 56)
    v[2] ^= 0xEE
    sip_rounds(v, 4)
    out[0] = v[0] ^ v[1] ^ v[2] ^ v[3]
    v[1] ^= 0xDD
    sip_rounds(v, 4)
    out[1] = v[0] ^ v[1] ^ v[2] ^ v[3]


def siphash128(bytes secret not None, offsets, data):
    """Returns SipHash-2-4 with 128 bits of output, as two words, for each cell of a column."""
    cdef View ends = View(offsets), cells = View(data)
    if len(secret) != 16 or ends.size < 4 or <size_t>ends.data % 4:
        raise ValueError("the secret is not 16 bytes, or the offsets are missing or misaligned")
    cdef const uint8_t* key = secret
    cdef uint64_t k0 = little_endian(key, 8), k1 = little_endian(key + 8, 8)
    cdef const int32_t* at = <const int32_t*>ends.data
    cdef int64_t row = 0, start, end, rows = ends.size // 4 - 1
    hashes = uninitialized(16 * rows)
    cdef uint64_t* out = <uint64_t*>PyByteArray_AS_STRING(hashes)
    with nogil:
        while row < rows:
            start, end = at[row], at[row + 1]
            if not 0 <= start <= end <= cells.size:
                break
            sip_hash(k0, k1, Span(cells.data + start, end - start), out + 2 * row)
            row += 1
    if row < rows:
        raise ValueError("a cell lies outside its column")
    return hashes


cdef uint32_t crc_product(uint32_t a, uint32_t b) noexcept nogil:
    """Multiplies two polynomials modulo CRC-32C's. The highest bit is the coefficient of x**0."""
    cdef uint32_t product = 0
    while a:
        if a >> 31:
            product ^= b
        a <<= 1
        b = (b >> 1) ^ (0x82F63B78U if b & 1 else 0U)
    return product


def crc32c_join(uint32_t first, uint32_t second, uint64_t second_length):
    """Returns the CRC-32C of two pieces joined, from that of each and the second's length."""
    cdef uint32_t power = 1U << 23  # x**8, which moves a checksum past one byte.
    while second_length:
        if second_length & 1:
            first = crc_product(power, first)
        power = crc_product(power, power)
        second_length >>= 1
    return first ^ second
