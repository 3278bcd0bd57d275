//! Socket addresses as the bytes that peers pass round: family, port, address, and a scope if there is one.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

/// The locator that dials `address`.
///
/// ```
/// let address = "[::1]:29500".parse()?;
/// assert_eq!(wireup_tcp::socket_address(&wireup_tcp::locator(address)), Some(address));
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
pub fn locator(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => [&[4][..], &port, &v4.ip().octets()].concat(),
        SocketAddr::V6(v6) if v6.scope_id() == 0 => [&[6][..], &port, &v6.ip().octets()].concat(),
        SocketAddr::V6(v6) => [&[6][..], &port, &v6.ip().octets(), &v6.scope_id().to_be_bytes()].concat(),
    }
}

/// The address in one of this transport's locators, or `None` if the bytes are not one.
pub fn socket_address(locator: &[u8]) -> Option<SocketAddr> {
    let (&[family, high, low], rest) = locator.split_first_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    match family {
        4 => Some(SocketAddr::new(IpAddr::from(<[u8; 4]>::try_from(rest).ok()?), port)),
        6 => {
            let (ip, scope) = rest.split_first_chunk::<16>()?;
            let scope = if scope.is_empty() { 0 } else { u32::from_be_bytes(scope.try_into().ok()?) };
            Some(SocketAddrV6::new((*ip).into(), port, 0, scope).into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(locator("10.0.0.2:258".parse().unwrap()), [4, 1, 2, 10, 0, 0, 2]);
    }

    #[test]
    fn a_scope_survives_and_a_wrong_length_does_not() {
        let address = "[fe80::1%7]:9".parse().unwrap();
        let bytes = locator(address);
        assert_eq!(socket_address(&bytes), Some(address));
        let valid: Vec<_> = (0..bytes.len()).filter(|&len| socket_address(&bytes[..len]).is_some()).collect();
        assert_eq!(valid, [19]);
    }
}
