//! Keeps a bounded amount of what a step prints and displays.

use std::collections::VecDeque;

use bytes::Bytes;
use encoding_rs::{Decoder, UTF_8};

use crate::{Display, Output, Value};

const MAX_DISPLAYS: usize = 100;
const MAX_DISPLAY_BYTES: usize = 64 << 20;
const MIME_TYPES: &[&str] =
    &["image/png", "image/jpeg", "image/svg+xml", "text/html", "text/markdown", "text/plain"];

pub(crate) type Listener<'a> = &'a mut (dyn FnMut(Output<'_>) + Send);

pub(super) struct Capture<'a> {
    listener: Option<Listener<'a>>,
    stdout: Stream,
    stderr: Stream,
    displays: Vec<Display>,
    display_bytes: usize,
    displays_dropped: usize,
}

pub(super) struct Captured {
    pub(super) logs: String,
    pub(super) stderr: String,
    pub(super) displays: Vec<Display>,
}

impl<'a> Capture<'a> {
    pub(super) fn new(max_chars: usize, listener: Option<Listener<'a>>) -> Self {
        Self {
            listener,
            stdout: Stream::new(max_chars),
            stderr: Stream::new(max_chars),
            displays: Vec::new(),
            display_bytes: 0,
            displays_dropped: 0,
        }
    }

    pub(super) fn stdout(&mut self, bytes: &[u8]) {
        let text = self.stdout.write(bytes, false);
        self.tell(Output::Stdout(&text));
    }

    pub(super) fn stderr(&mut self, bytes: &[u8]) {
        let text = self.stderr.write(bytes, false);
        self.tell(Output::Stderr(&text));
    }

    pub(super) fn display(&mut self, body: &Bytes) {
        let room = MAX_DISPLAY_BYTES.saturating_sub(self.display_bytes);
        match parse_display(body, room).filter(|_| self.displays.len() < MAX_DISPLAYS) {
            Some(display) => {
                self.tell(Output::Display(&display));
                self.display_bytes += body.len();
                self.displays.push(display);
            }
            None => self.displays_dropped += 1,
        }
    }

    pub(super) fn finish(mut self) -> Captured {
        if self.displays_dropped > 0 {
            let notice = format!(
                "{} displays were dropped: a step keeps {MAX_DISPLAYS}, of {} MiB in all.\n",
                self.displays_dropped,
                MAX_DISPLAY_BYTES >> 20
            );
            self.stderr(notice.as_bytes());
        }
        Captured {
            logs: self.stdout.finish(),
            stderr: self.stderr.finish(),
            displays: self.displays,
        }
    }

    fn tell(&mut self, output: Output<'_>) {
        if let Some(listener) = &mut self.listener {
            listener(output);
        }
    }
}

fn parse_display(body: &Bytes, limit: usize) -> Option<Display> {
    let Value::Tuple(fields) = Value::decode(body, limit).ok()? else { return None };
    match <[Value; 3]>::try_from(fields).ok()? {
        [Value::Str(mime), Value::Bytes(data), Value::Str(text)]
            if MIME_TYPES.contains(&&*mime) =>
        {
            Some(Display { mime, data: *data, text })
        }
        _ => None,
    }
}

struct Stream {
    /// A character can be split between two writes.
    decoder: Option<Decoder>,
    text: HeadAndTail,
}

impl Stream {
    fn new(max_chars: usize) -> Self {
        Self { decoder: None, text: HeadAndTail::new(max_chars) }
    }

    fn write(&mut self, bytes: &[u8], last: bool) -> String {
        let decoder = self.decoder.get_or_insert_with(|| UTF_8.new_decoder_without_bom_handling());
        let room = decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default();
        let mut text = String::with_capacity(room);
        let _ = decoder.decode_to_string(bytes, &mut text, last);
        self.text.push(&text);
        text
    }

    fn finish(mut self) -> String {
        if self.decoder.is_none() {
            return String::new();
        }
        self.write(&[], true);
        self.text.finish()
    }
}

/// The start and the end of a text, within a number of characters.
struct HeadAndTail {
    max_chars: usize,
    head: String,
    head_room: usize,
    tail: VecDeque<char>,
    truncated: bool,
}

impl HeadAndTail {
    fn new(max_chars: usize) -> Self {
        Self {
            max_chars,
            head: String::new(),
            head_room: max_chars / 2,
            tail: VecDeque::new(),
            truncated: false,
        }
    }

    fn push(&mut self, text: &str) {
        let split = text.char_indices().nth(self.head_room).map_or(text.len(), |(at, _)| at);
        let (head, rest) = text.split_at(split);
        self.head.push_str(head);
        self.head_room -= head.chars().count();

        // One more than fits is enough to know that something was cut.
        let tail_room = self.max_chars.div_ceil(2);
        let start = rest.char_indices().nth_back(tail_room).map_or(0, |(at, _)| at);
        self.tail.extend(rest[start..].chars());
        let excess = self.tail.len().saturating_sub(tail_room);
        self.tail.drain(..excess);
        self.truncated |= excess > 0;
    }

    fn finish(mut self) -> String {
        if self.truncated {
            // The marker that smolagents' prompts have taught models.
            let limit = self.max_chars;
            let marker = format!(
                "\n..._This content has been truncated to stay below {limit} characters_...\n"
            );
            self.head.push_str(&marker);
        }
        self.head.extend(self.tail);
        self.head
    }
}

/// `text`, with its middle cut out if it has more than `max_chars` characters.
pub(crate) fn truncate(text: &str, max_chars: usize) -> String {
    let mut kept = HeadAndTail::new(max_chars);
    kept.push(text);
    kept.finish()
}
