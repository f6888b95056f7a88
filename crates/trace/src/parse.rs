//! Streams the events of a file in Chrome's trace format, holding one at a time.

use crate::Error;
use crate::event::RawEvent;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The JSON parser holds a whole string in memory, so the text between two events is bounded.
const MAX_EVENT_MIB: usize = 16;
/// Parser errors quote the input, which may be long.
const MAX_MESSAGE_CHARS: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Complete,
    Truncated,
}

pub fn each_event(input: impl Read, mut take: impl FnMut(RawEvent)) -> Result<Ending, Error> {
    let (unparsed_bytes, has_events) = (Cell::new(0), Cell::new(false));
    let mut take = |event| {
        unparsed_bytes.set(0);
        take(event);
    };
    let text = Bounded { input: text(input)?, unparsed_bytes: &unparsed_bytes };
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let parsed = Events { take: &mut take, found: &has_events }.deserialize(&mut json);
    let not_a_trace = |why: &str| Err(Error::NotATrace(why.into()));
    let Err(error) = parsed.and_then(|()| json.end()) else {
        return if has_events.get() {
            Ok(Ending::Complete)
        } else {
            not_a_trace("it has no \"traceEvents\"")
        };
    };
    let ends_early = error.is_eof() || error.io_error_kind() == Some(io::ErrorKind::UnexpectedEof);
    match error.io_error_kind() {
        _ if ends_early && has_events.get() => Ok(Ending::Truncated),
        _ if ends_early && unparsed_bytes.get() == 0 => not_a_trace("it is empty"),
        Some(io::ErrorKind::FileTooLarge) => {
            not_a_trace(&format!("it goes on for {MAX_EVENT_MIB} MiB without an event"))
        }
        Some(_) if !ends_early => Err(Error::Io(error.into())),
        _ => {
            let why: String = error.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
            not_a_trace(&format!("reading it as JSON gave: {why}"))
        }
    }
}

/// The input as UTF-8, unzipped if its first bytes say so.
fn text<'a>(mut input: impl Read + 'a) -> io::Result<impl Read + 'a> {
    let mut magic = Vec::new();
    input.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    let is_gzip = magic == GZIP_MAGIC;
    let input = io::Cursor::new(magic).chain(input);
    let bytes: Box<dyn Read> =
        if is_gzip { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) };
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes))
}

/// Fails once too much has been read since `unparsed_bytes` was last cleared.
struct Bounded<'a, R> {
    input: R,
    unparsed_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unparsed_bytes.get() > MAX_EVENT_MIB << 20 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let count = self.input.read(buffer)?;
        self.unparsed_bytes.set(self.unparsed_bytes.get() + count);
        Ok(count)
    }
}

/// An array of events, or an object that has one under `traceEvents`.
struct Events<'a, F> {
    take: &'a mut F,
    found: &'a Cell<bool>,
}

impl<'de, F: FnMut(RawEvent)> DeserializeSeed<'de> for Events<'_, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, F: FnMut(RawEvent)> Visitor<'de> for Events<'_, F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of events")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<(), E> {
        Err(E::invalid_type(de::Unexpected::Other("text"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        self.found.set(true);
        while let Some(event) = events.next_element()? {
            (self.take)(event);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            if key == "traceEvents" {
                fields.next_value_seed(Events { take: &mut *self.take, found: self.found })?;
            } else {
                fields.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
