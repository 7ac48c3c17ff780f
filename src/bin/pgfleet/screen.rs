//! Standard output, whether it is a terminal, a file or a pipe that closes early.

use std::io::{self, ErrorKind, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::failure::Failure;
use crate::text::escape;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

/// Text in one style. It is escaped when it is made, so no other way leads to the screen.
pub struct Piece {
    text: String,
    style: Style,
}

pub type Line = Vec<Piece>;

impl Piece {
    pub fn new(text: impl AsRef<str>, style: Style) -> Self {
        Self { text: escape(text.as_ref()), style }
    }

    pub fn width(&self) -> usize {
        self.text.width()
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// Shortens it to at most `width` columns, with a mark where it was cut.
    pub fn cut(&mut self, width: usize) {
        if self.width() > width {
            let mut used = 0;
            self.text.retain(|c| {
                used += c.width().unwrap_or(0);
                used < width
            });
            self.text.extend((width > 0).then_some('…'));
        }
    }
}

impl<T: AsRef<str>> From<T> for Piece {
    fn from(text: T) -> Self {
        Self::new(text, PLAIN)
    }
}

#[derive(Clone, Copy)]
pub struct Screen {
    pub is_terminal: bool,
    colour: bool,
    pub width: usize,
    pub height: usize,
}

impl Screen {
    pub fn detect() -> Self {
        let is_terminal = io::stdout().is_terminal()
            && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
        let colour = is_terminal && std::env::var_os("NO_COLOR").is_none_or(|no| no.is_empty());
        let size = terminal_size::terminal_size().filter(|_| is_terminal);
        let (width, height) = size
            .map_or((usize::MAX, usize::MAX), |(width, height)| (width.0.into(), height.0.into()));
        Self { is_terminal, colour, width, height }
    }

    /// The same screen, with long lines left whole.
    pub fn uncut(self) -> Self {
        Self { width: usize::MAX, ..self }
    }

    /// The lines as text, each cut to the width and ended with a newline.
    pub fn render(self, lines: impl IntoIterator<Item = Line>) -> String {
        let mut text = String::new();
        for line in lines {
            let mut room = self.width;
            for mut piece in line {
                piece.cut(room);
                room = room.saturating_sub(piece.width());
                match self.colour {
                    true => text += &format!("{0}{1}{0:#}", piece.style, piece.text),
                    false => text += &piece.text,
                }
            }
            text.push('\n');
        }
        text
    }
}

/// Writes text that is already safe. Returns whether anyone still reads it.
pub fn offer(text: &str) -> Result<bool, Failure> {
    let mut out = io::stdout().lock();
    written(out.write_all(text.as_bytes()).and_then(|()| out.flush()))
}

/// A reader that has seen enough is no failure, but a full disk is.
pub fn written(outcome: io::Result<()>) -> Result<bool, Failure> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::CouldNot(format!("cannot write the output: {error}"))),
    }
}

/// Writes text that is already safe.
pub fn print(text: &str) -> Result<(), Failure> {
    offer(text).map(drop)
}

/// Writes one line.
pub fn say(line: &str) -> Result<(), Failure> {
    print(&(escape(line) + "\n"))
}

/// Writes one line beside the output, where a pipe does not take it for data.
pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", escape(line));
}
