//! Plain HTTP requests with exactly the headers that a test gives.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::wait::within;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(found, _)| found.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    /// That it is the redirect after an action, with this notice.
    #[track_caller]
    pub fn assert_done(&self, notice: &str) {
        assert!(
            self.header("location").ends_with(&format!("done={notice}")),
            "not {notice}: {self:?}"
        );
    }

    #[track_caller]
    pub fn assert(&self, status: u16, text: &str) {
        assert!(
            self.status == status && self.body.contains(text),
            "not {status} with {text:?}: {self:?}"
        );
    }
}

/// `line` is a method and a path. The `Host` is the server's unless `headers` has one.
pub async fn request(server: SocketAddr, line: &str, headers: &[&str], form: &str) -> Reply {
    let mut head = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n", form.len());
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        head += &format!("Host: {server}\r\n");
    }
    head.extend(headers.iter().map(|header| format!("{header}\r\n")));
    let mut stream = TcpStream::connect(server).await.unwrap();
    stream.write_all(format!("{head}\r\n{form}").as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    // A server that has not read the whole form resets the connection after its reply.
    let _ = within(line, stream.read_to_end(&mut reply)).await;
    let reply = String::from_utf8(reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

pub async fn get(server: SocketAddr, path: &str) -> Reply {
    request(server, &format!("GET {path}"), &[], "").await
}

/// As a form on the server's own page does.
pub async fn post(server: SocketAddr, path: &str, form: &str) -> Reply {
    request(server, &format!("POST {path}"), &["Sec-Fetch-Site: same-origin"], form).await
}

/// The hidden fields of the first form on a page that is posted, encoded as a browser sends them.
pub fn hidden_fields(page: &Reply) -> String {
    let form =
        page.body.split(r#"method="post""#).nth(1).unwrap_or_else(|| panic!("no form: {page:?}"));
    let inputs =
        form.split("</form>").next().unwrap().split(r#"<input type="hidden" name=""#).skip(1);
    let field = |input: &str| {
        let (name, rest) = input.split_once(r#"" value=""#).unwrap();
        let value = rest.split('"').next().unwrap().replace("&quot;", "\"").replace("&lt;", "<");
        (name.to_owned(), value.replace("&gt;", ">").replace("&amp;", "&"))
    };
    serde_urlencoded::to_string(Vec::from_iter(inputs.map(field))).unwrap()
}

/// Opens an action's form, and sends it with what is `typed`.
pub async fn submit(server: SocketAddr, path: &str, typed: &str) -> Reply {
    post(server, path, &format!("{}&{typed}", hidden_fields(&get(server, path).await))).await
}
