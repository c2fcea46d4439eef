// Orthanc has no setting for the address that it listens on. Preloaded, this turns "any" into loopback.
#include <dlfcn.h>
#include <netinet/in.h>

extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  const auto real_bind = reinterpret_cast<decltype(&bind)>(dlsym(RTLD_NEXT, "bind"));
  if (address->sa_family != AF_INET) return real_bind(socket, address, length);
  auto local = *reinterpret_cast<const sockaddr_in*>(address);
  local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return real_bind(socket, reinterpret_cast<const sockaddr*>(&local), length);
}
