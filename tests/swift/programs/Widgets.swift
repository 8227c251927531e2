// Classes, categories and protocols that the Objective-C runtime sees.

@objc public protocol Resizable { func resize(by amount: Int32) }

public class Button: View, Drawable, Resizable {
    @objc public var clickCount: Int32 = 0
    @objc public dynamic func click() -> Int32 { layOut { $0 + self.clickCount } }
    public func draw() -> Int32 { click() }
    public func resize(by amount: Int32) { width += amount }
}

extension Button { @objc public func highlight() -> Int32 { 1 } }
extension Button { @objc public class func getDefaultWidth() -> Int32 { 80 } }
extension View { @objc public var doubledWidth: Int32 { 2 * width } }

public class GenericView<Content>: View { public var content: Content? }

public final class Model { public var names: [String] = [] }

@main struct Widgets {
    static func main() {
        let drawable: Drawable = Button()
        print(drawable.draw(), drawable.erase?() ?? 0, drawable is Resizable, GenericView<Model>().doubledWidth)
    }
}
