// A library whose types the runtime finds through their metadata.

public protocol Shape {
    associatedtype Unit: Numeric
    var area: Unit { get }
    func getName() -> String
}

extension Shape {
    public func getName() -> String { "a shape without a name" }
}

public struct Square: Shape, Hashable {
    public var side: Int
    public init(side: Int) { self.side = side }
    public var area: Int { side * side }
}

// These two types have identical code, but must keep distinct metadata.
public struct Meters { public var value = 1; public init() {} }
public struct Inches { public var value = 1; public init() {} }

public indirect enum Path {
    case point(x: Int, y: Int), label(String), joined(Path, Path), closed
}

open class Layer<Content> {
    public var contents: [Content]
    public init(_ contents: [Content]) { self.contents = contents }
    open func getCount() -> Int { contents.count }
    open func render() async throws -> String { "\(getCount()) of \(Content.self)" }
}

// The program names this class only in a string.
public final class Plugin {}

public func makeDefaultShape() -> some Shape { Square(side: 6) }

public dynamic func getScale() -> Int { 2 }

// A static string has its top bit set, and points 32 bytes before its characters.
public var captions = ["the first caption of the drawing", "second caption of the drawing", "caption of the drawing"]

// These accessors are identical, and only another image compares their addresses.
@frozen public struct Insets {
    public var storage = 8
    public init() {}
    public var top: Int { storage }
    public var bottom: Int { storage }
}
