//! Lets an example try its own HTTP routes.

use std::net::SocketAddr;
use std::time::Duration;

use pgfleet::BoxError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

/// Checks an answer. A GET is asked again until it is right, as workers take a moment to start.
pub async fn expect(app: SocketAddr, line: &str, expected: &str) -> Result<(), BoxError> {
    let deadline = Instant::now() + Duration::from_secs(25);
    loop {
        let body = request(app, line).await?;
        if body == expected {
            println!("{line}\n    {}", body.replace('\n', "\n    "));
            return Ok(());
        }
        if !line.starts_with("GET") || Instant::now() > deadline {
            return Err(format!("{line} answered {body:?}, not {expected:?}").into());
        }
        sleep(Duration::from_millis(100)).await;
    }
}

pub async fn request(app: SocketAddr, line: &str) -> Result<String, BoxError> {
    request_with(app, line, "").await
}

/// Each of the `headers` ends in CRLF.
pub async fn request_with(app: SocketAddr, line: &str, headers: &str) -> Result<String, BoxError> {
    let mut stream = tokio::net::TcpStream::connect(app).await?;
    let head = format!("{line} HTTP/1.0\r\nHost: {app}\r\nContent-Length: 0\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await?;
    let mut response = String::new();
    stream.read_to_string(&mut response).await?;
    Ok(response.split_once("\r\n\r\n").ok_or("the response has no body")?.1.to_owned())
}
