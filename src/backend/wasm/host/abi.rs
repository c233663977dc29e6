//! Arguments and results, as the component model's canonical ABI lays them out in memory.

use std::io;

use bytes::Bytes;
use rustix::io::Errno;
use wasmtime::Result;
use wasmtime::error::Context;

/// The most that any import has, besides the address for its result.
pub(crate) const MAX_ARGS: usize = 10;
const MAX_PATH: usize = 4096;

/// A call's arguments, read from left to right.
pub(super) struct Args<'a> {
    memory: &'a [u8],
    values: std::array::IntoIter<u64, MAX_ARGS>,
}

impl<'a> Args<'a> {
    pub(super) fn new(memory: &'a [u8], values: [u64; MAX_ARGS]) -> Self {
        Self { memory, values: values.into_iter() }
    }

    pub(super) fn u64(&mut self) -> u64 {
        self.values.next().unwrap_or_default()
    }

    pub(super) fn u32(&mut self) -> u32 {
        self.u64().try_into().unwrap_or(u32::MAX)
    }

    /// A list whose items are `item_size` bytes each.
    pub(super) fn list(&mut self, item_size: usize) -> io::Result<&'a [u8]> {
        let (start, count) = (self.u32() as usize, self.u32() as usize);
        let list = self.memory.get(start..).and_then(|rest| rest.get(..count * item_size));
        Ok(list.ok_or(Errno::FAULT)?)
    }

    pub(super) fn path(&mut self) -> io::Result<&'a str> {
        let path =
            Some(self.list(1)?).filter(|path| path.len() <= MAX_PATH).ok_or(Errno::NAMETOOLONG)?;
        Ok(str::from_utf8(path).map_err(|_| Errno::ILSEQ)?)
    }
}

/// All that a call does to the guest. Applying the same answers again replays a request.
#[derive(Debug, Clone, Default)]
pub(crate) struct Answer {
    /// A result that fits in a register.
    scalar: u64,
    /// Any other result, to be written where the guest asked.
    record: Vec<u8>,
    /// Each list in `record`: where its address belongs, and its items.
    lists: Vec<(usize, Items)>,
}

#[derive(Debug, Clone)]
enum Items {
    Bytes(Bytes),
    /// Items that hold lists themselves.
    Nested(Answer),
}

impl Answer {
    pub(super) fn scalar(value: impl Into<u64>) -> Self {
        Self { scalar: value.into(), ..Self::default() }
    }

    pub(super) fn record() -> Self {
        Self::default()
    }

    /// A `result<_, error-code>` whose payload is aligned to `align`.
    pub(super) fn result(align: usize, outcome: io::Result<Self>) -> Self {
        match outcome {
            Ok(payload) => Self::case(0, align, payload),
            Err(error) => Self::case(1, align, Self::record().u8(error_code(&error))),
        }
    }

    /// One case of a variant, an option or a result.
    pub(super) fn case(index: u8, align: usize, payload: Self) -> Self {
        let mut record = vec![0; align];
        record[0] = index;
        record.extend(payload.record);
        let lists = payload.lists.into_iter().map(|(at, items)| (at + align, items)).collect();
        Self { scalar: 0, record, lists }
    }

    pub(super) fn u8(self, value: u8) -> Self {
        self.field([value])
    }

    pub(super) fn u32(self, value: u32) -> Self {
        self.field(value.to_le_bytes())
    }

    pub(super) fn u64(self, value: u64) -> Self {
        self.field(value.to_le_bytes())
    }

    pub(super) fn list(self, items: impl Into<Bytes>, item_size: usize) -> Self {
        let items = items.into();
        let count = items.len() / item_size;
        self.pointer(Items::Bytes(items), count)
    }

    /// A list of one record.
    pub(super) fn singleton(self, item: Self) -> Self {
        self.pointer(Items::Nested(item), 1)
    }

    fn pointer(self, items: Items, count: usize) -> Self {
        // Any aligned address but null will do for an empty list.
        let mut answer = self.u32(8).u32(count.try_into().unwrap_or(u32::MAX));
        if count > 0 {
            answer.lists.push((answer.record.len() - 8, items));
        }
        answer
    }

    fn field<const N: usize>(mut self, bytes: [u8; N]) -> Self {
        self.record.resize(self.record.len().next_multiple_of(N), 0);
        self.record.extend(bytes);
        self
    }

    /// About how much memory keeping it takes.
    pub(crate) fn size(&self) -> usize {
        size_of::<Self>()
            + self.record.len()
            + self.lists.iter().map(|(_, items)| items.len()).sum::<usize>()
    }
}

impl Items {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Nested(answer) => answer.record.len(),
        }
    }
}

/// Lists that wait for the guest to allocate their memory.
#[derive(Default)]
pub(super) struct Placements(Vec<(Option<usize>, Items)>);

impl Placements {
    /// Writes an answer's record. Returns its scalar, or the size of its first list.
    pub(super) fn deliver(&mut self, answer: Answer, at: usize, memory: &mut [u8]) -> Result<u64> {
        if answer.record.is_empty() {
            return Ok(answer.scalar);
        }
        write(memory, at, &answer.record)?;
        self.0.extend(answer.lists.into_iter().map(|(offset, items)| (Some(at + offset), items)));
        Ok(self.next_size().into())
    }

    pub(super) fn start_request(&mut self, request: Bytes) -> u32 {
        self.0.clear();
        self.0.push((None, Items::Bytes(request)));
        self.next_size()
    }

    /// Writes the waiting list at `address`. Returns the size of the next one, or zero.
    pub(super) fn place(&mut self, address: u32, memory: &mut [u8]) -> Result<u32> {
        let (pointer, items) = self.0.pop().context("it placed a list that does not exist")?;
        if let Some(pointer) = pointer {
            write(memory, pointer, &address.to_le_bytes())?;
        }
        match items {
            Items::Bytes(bytes) => write(memory, address as usize, &bytes)?,
            Items::Nested(answer) => drop(self.deliver(answer, address as usize, memory)?),
        }
        Ok(self.next_size())
    }

    fn next_size(&self) -> u32 {
        self.0.last().map_or(0, |(_, items)| items.len().try_into().unwrap_or(u32::MAX))
    }
}

fn write(memory: &mut [u8], at: usize, bytes: &[u8]) -> Result<()> {
    let target =
        memory.get_mut(at..at + bytes.len()).context("it passed an address outside its memory")?;
    target.copy_from_slice(bytes);
    Ok(())
}

/// The case of `wasi:filesystem/types.error-code`.
fn error_code(error: &io::Error) -> u8 {
    // In the order of the WIT enum.
    const CODES: [Errno; 37] = [
        Errno::ACCESS,
        Errno::AGAIN,
        Errno::ALREADY,
        Errno::BADF,
        Errno::BUSY,
        Errno::DEADLK,
        Errno::DQUOT,
        Errno::EXIST,
        Errno::FBIG,
        Errno::ILSEQ,
        Errno::INPROGRESS,
        Errno::INTR,
        Errno::INVAL,
        Errno::IO,
        Errno::ISDIR,
        Errno::LOOP,
        Errno::MLINK,
        Errno::MSGSIZE,
        Errno::NAMETOOLONG,
        Errno::NODEV,
        Errno::NOENT,
        Errno::NOLCK,
        Errno::NOMEM,
        Errno::NOSPC,
        Errno::NOTDIR,
        Errno::NOTEMPTY,
        Errno::NOTRECOVERABLE,
        Errno::NOTSUP,
        Errno::NOTTY,
        Errno::NXIO,
        Errno::OVERFLOW,
        Errno::PERM,
        Errno::PIPE,
        Errno::ROFS,
        Errno::SPIPE,
        Errno::TXTBSY,
        Errno::XDEV,
    ];
    const IO: u8 = 13;
    let errno = Errno::from_io_error(error).unwrap_or(match error.kind() {
        // How cap-std refuses a path that leads outside.
        io::ErrorKind::PermissionDenied => Errno::ACCESS,
        io::ErrorKind::StorageFull => Errno::NOSPC,
        io::ErrorKind::InvalidInput => Errno::INVAL,
        _ => Errno::IO,
    });
    (0..).zip(CODES).find(|(_, each)| *each == errno).map_or(IO, |(code, _)| code)
}
