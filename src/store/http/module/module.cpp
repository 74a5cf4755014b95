#include "store/http/module/module.h"

#include <pugixml.hpp>

namespace ckavg::http {
namespace {

XmlElement convert(const pugi::xml_node& node, int levels_below) {
  XmlElement element{node.name(), node.text().get(), {}};
  for (const pugi::xml_node& child : node.children()) {
    if (levels_below == 0 || child.type() != pugi::node_element) continue;
    element.children.push_back(convert(child, levels_below - 1));
  }
  return element;
}

XmlElement parse_xml(std::string_view text) {
  pugi::xml_document document;
  if (!document.load_buffer(text.data(), text.size())) return {};
  return convert(document.document_element(), 3);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const Transport ckavg_transport_2 = {
    .exchange = exchange, .parse_xml = parse_xml, .find_machine_keys = find_machine_keys};

}  // namespace ckavg::http
